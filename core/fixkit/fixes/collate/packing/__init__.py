"""Several samples in one row, kept apart from each other."""
