"""Batches from ragged samples."""
