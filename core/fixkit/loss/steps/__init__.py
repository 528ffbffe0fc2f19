"""Row steps: what happens to a chunk of logits between the matmuls."""
