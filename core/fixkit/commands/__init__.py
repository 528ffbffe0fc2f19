"""The ``fixkit`` command and its subcommands."""
