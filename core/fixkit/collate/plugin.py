"""Hooks of the collate fix."""
