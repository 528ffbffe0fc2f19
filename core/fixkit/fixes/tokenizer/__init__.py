"""Special tokens that exist and agree."""
