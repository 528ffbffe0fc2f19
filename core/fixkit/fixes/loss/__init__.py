"""Losses that never hold the full logits, and token-weighted gradient accumulation."""
