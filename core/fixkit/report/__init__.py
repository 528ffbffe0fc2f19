"""The report of a run: its findings, on the terminal and as JSON."""

import functools

from fixkit._moved import moved_name

__getattr__ = functools.partial(moved_name, __name__)
