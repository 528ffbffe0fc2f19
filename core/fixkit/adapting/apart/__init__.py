"""Runs the parts of a ``SplitBatch`` through the user's step, and weighs them as one batch."""
