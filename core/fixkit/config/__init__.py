"""Settings: their schema, where they come from, and how their files are read."""

from fixkit._moved import add_old_modules

add_old_modules(__name__)
