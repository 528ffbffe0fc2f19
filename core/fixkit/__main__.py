"""``python -m fixkit``."""

from fixkit.commands.cli import main

main()
