"""``fixkit selftest``: checks the fixes on a device, and times the loss there."""
