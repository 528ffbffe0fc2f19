"""``fixkit selftest``: checks every fix on a device, and times the loss there."""
