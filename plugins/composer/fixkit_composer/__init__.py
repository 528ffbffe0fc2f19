"""fixkit for Composer and llm-foundry: ``Trainer(algorithms=[fixkit_composer.FixKit()])``.

``FixKit`` loads on first use, because every process under ``fixkit run`` imports this package.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fixkit_composer.algorithm import FixKit as FixKit
else:
    __all__ = ["FixKit"]

    def __getattr__(name: str) -> Any:
        if name != "FixKit":
            raise AttributeError(f"module 'fixkit_composer' has no attribute {name!r}")
        from fixkit_composer.algorithm import FixKit

        return FixKit

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
