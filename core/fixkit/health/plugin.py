"""Hooks of the health check."""
