"""Entry module."""
