"""``fixkit run``: fixkit in a command and its children, with no change to their code."""
