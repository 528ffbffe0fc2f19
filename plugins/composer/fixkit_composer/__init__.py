"""fixkit for Composer."""
