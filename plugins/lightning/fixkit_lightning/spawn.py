"""Keeps the parent's copy of the model in step with those of its spawned or forked workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit import Session
from fixkit_lightning import facts, seams, tokenizers


@dataclass
class Parent:
    """What a process knows of a model, and a spawned one would not.

    Attributes:
        session: The session that the model has.
        has_values: Whether it is built, and not on the meta device.
    """

    session: Session | None
    has_values: bool

    @staticmethod
    def of(module: nn.Module) -> Parent:
        """Describe ``module`` as this process knows it."""
        return Parent(Session.of(module), facts.has_values(module))

    def has_loaded(self, session: Session) -> bool:
        """Whether ``init.weights`` went into the model before, which may have been trained since."""
        before = self.session is not None and self.session.config.init.weights is not None
        return before and self.has_values and session.config.init.weights is not None


class Homecoming:
    """Goes back with a worker's results, which the parent unpickles before it takes the weights.

    It then fixes the parent's model as the worker's was, or else the weights would not fit grown
    embeddings, would be rounded to fp16, or would vanish on the meta device.
    """

    def __init__(self, session: Session, module: nn.Module) -> None:
        self._arguments = session.config, _dtypes(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _fix_parent, self._arguments


def _fix_parent(config: Any, dtypes: dict[str, torch.dtype]) -> None:
    trainer = seams.launching_trainer()
    if trainer is None or not _dtypes(module := trainer.lightning_module).keys() >= dtypes.keys():
        return  # The model was built in the workers, and Lightning leaves it there.
    from fixkit_lightning.callback import requests_among
    from fixkit_lightning.choice import choose

    session = choose(requests_among(trainer.callbacks), Session.of(module))
    session.config = config
    tokenizer = tokenizers.of_trainer(trainer)
    run = session.describe(module, training=True, tokenizer=tokenizer)
    session.fix(run, "init", "tokenizer", *["precision"] if _dtypes(module) != dtypes else [])


def _dtypes(module: nn.Module) -> dict[str, torch.dtype]:
    return {name: p.dtype for name, p in module.named_parameters(remove_duplicate=False)}
