"""fixkit for Ludwig. ``fixkit.apply`` and ``fixkit run`` reach it through its entry point."""

from fixkit_ludwig.plugin import load as load

__all__ = ["load"]
