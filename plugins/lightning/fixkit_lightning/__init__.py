"""fixkit for Lightning."""
