"""A linear layer and its loss, computed in chunks of tokens."""
