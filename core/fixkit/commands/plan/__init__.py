"""``fixkit plan``: the memory of a training step, known before any weight is loaded."""
