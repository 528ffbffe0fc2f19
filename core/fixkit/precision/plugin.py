"""Hooks of the precision fix."""
