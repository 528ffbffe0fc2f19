"""Lightning comes as two packages, with the same code and different classes."""

from __future__ import annotations

import importlib
import sys

from fixkit import FixkitError

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")


def is_a(target: object, name: str, packages: tuple[str, ...] = TRAINERS) -> bool:
    """Whether ``target`` is of the class ``name`` of either package. Nothing is imported."""
    kinds = (getattr(sys.modules.get(package), name, None) for package in packages)
    return any(isinstance(kind, type) and isinstance(target, kind) for kind in kinds)


def callback_classes() -> tuple[type, ...]:
    """Return the ``Callback`` of each package that imports: the user may yet turn to either."""
    found, problems = [], []
    for package in TRAINERS:
        try:
            found.append(importlib.import_module(package).Callback)
        except Exception as error:  # A broken leftover of one must not block the other.
            problems.append(f"{package}: {error}")
    if not found:
        raise FixkitError(
            f"fixkit_lightning needs Lightning, which did not import ({'; '.join(problems)}). "
            "Install lightning or pytorch-lightning."
        )
    return tuple(dict.fromkeys(found))
