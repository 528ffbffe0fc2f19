"""``fixkit.apply`` on a ``LightningModule``: whichever trainer runs it gets the callback."""

from __future__ import annotations

import functools
from typing import Any

from fixkit import Session
from fixkit_lightning.callback import add_to_trainer
from fixkit_lightning.facts import has_values
from fixkit_lightning.wrapping import Method, Wrapped


def follow(module: Any, session: Session) -> None:
    """Meet the module's trainers where they ask it for callbacks."""
    session.report.relay()  # Workers can reach only one that was made before them.
    wrapper = functools.partial(_configure_callbacks, module, session)
    Wrapped(module, "configure_callbacks", wrapper, travels=True)


def is_unfinished(module: Any) -> bool:
    """Whether ``configure_model`` has yet to build the model, or to shard it while on meta."""
    owners = [kind for kind in type(module).__mro__ if "configure_model" in vars(kind)]
    return len(owners) > 1 and not has_values(module)


def _configure_callbacks(module: Any, session: Session, method: Method) -> Any:
    try:
        trainer = module.trainer
    except RuntimeError:  # The user is asking, not a trainer.
        return method()
    own = method()
    add_to_trainer(trainer, session, first=False)
    return own
