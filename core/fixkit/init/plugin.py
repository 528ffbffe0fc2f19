"""Hooks of the init fix."""
