"""Checks that what is trained gets saved, and that what was saved is restored."""
