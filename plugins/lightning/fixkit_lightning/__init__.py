"""fixkit for Lightning. ``FixKit`` loads on first use, so importing this imports no framework."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fixkit_lightning.callback import FixKit as FixKit
else:
    __all__ = ["FixKit"]

    def __getattr__(name: str) -> Any:
        if name != "FixKit":
            raise AttributeError(f"module 'fixkit_lightning' has no attribute {name!r}")
        from fixkit_lightning.callback import FixKit

        return FixKit
