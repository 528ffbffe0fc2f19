"""Hooks of the tokenizer fix."""
