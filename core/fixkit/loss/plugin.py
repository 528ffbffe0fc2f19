"""Hooks of the loss fix."""
