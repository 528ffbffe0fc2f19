"""Moved to ``fixkit.common.checkpoint``."""

from fixkit.common.checkpoint import LazyTensor as LazyTensor
