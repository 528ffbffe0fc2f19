"""``fixkit doctor``: what is installed, what is configured, and what the fixes would do."""
