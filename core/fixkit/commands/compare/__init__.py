"""``fixkit compare``: a command's first steps without and with fixkit, side by side."""
