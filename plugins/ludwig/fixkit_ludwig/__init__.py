"""fixkit for Ludwig."""
