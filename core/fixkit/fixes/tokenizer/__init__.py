"""Makes sure that special tokens exist, and that the model's ids and embeddings match them."""
