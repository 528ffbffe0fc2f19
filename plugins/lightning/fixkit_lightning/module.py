"""``fixkit.apply`` on a ``LightningModule``: whichever trainer runs it gets the callback."""

from __future__ import annotations

import functools
from typing import Any

from fixkit import Finding, Session
from fixkit.adapting import Method, Wrapped
from fixkit_lightning.callback import add_to_trainer
from fixkit_lightning.facts import has_values, overrides
from fixkit_lightning.packages import is_a
from fixkit_lightning.trainer import is_too_late


def follow(module: Any, session: Session) -> bool:
    """Meet the module's trainers where they ask it for callbacks.

    Returns:
        Whether the fixes must wait for ``configure_model`` to build the model, or to shard it.
    """
    session.report.relay()  # Workers can reach only one that was made before them.
    wrapper = functools.partial(_configure_callbacks, module, session)
    Wrapped(module, "configure_callbacks", wrapper, travels=True)
    if (trainer := _trainer_of(module)) is not None and is_too_late(trainer):
        seen = "fixkit.apply came after the Trainer had started: its loaders and steps go unseen."
        for fix in ("collate", "health"):
            session.report.add(Finding(fix, "warning", seen, "Call it before fit.", fix))
        return False
    return overrides(module, "configure_model") and not has_values(module)


def _configure_callbacks(module: Any, session: Session, method: Method) -> Any:
    own = method()
    if (trainer := _trainer_of(module)) is not None:
        add_to_trainer(trainer, session, first=False)
    return own


def _trainer_of(module: Any) -> Any:
    try:
        trainer = module.trainer
    except RuntimeError:
        return None
    return trainer if is_a(trainer, "Trainer") else None  # Fabric gives it a stand-in.
