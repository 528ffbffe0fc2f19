"""Checks and repairs of a batch's tokens and labels."""
