"""Keeps the parent's copy of the model in step with those of its spawned or forked workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit import Finding, Session
from fixkit_lightning import facts, seams, tokenizers
from fixkit_lightning.choice import choose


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
        """Whether ``init.weights`` went into the model, which may have been trained since."""
        before = self.session is not None and self.session.config.init.weights is not None
        return before and self.has_values and session.config.init.weights is not None


class Homecoming:
    """Goes back with a worker's results, which the parent unpickles before it takes the weights.

    It then fixes the parent's model as the worker's was, or else the weights would not fit grown
    embeddings, would be rounded to fp16, or would vanish on meta. Make it before any fix.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before = {name: (p.shape, p.dtype) for name, p in module.named_parameters()}

    def __reduce__(self) -> tuple[Any, ...]:
        # It must stay small: the parent reads the pipe only after the worker has ended.
        now = dict(self._module.named_parameters())
        kept = [(name, p, *self._before[name]) for name, p in now.items() if name in self._before]
        grown = {name: tuple(p.shape) for name, p, shape, _ in kept if p.shape != shape}
        upcast = any(p.dtype == torch.float32 != dtype for _, p, _, dtype in kept)
        return _fix_parent, (len(kept) == len(now), grown, upcast)


def _fix_parent(is_whole: bool, grown: dict[str, tuple[int, ...]], upcast: bool) -> None:
    from fixkit_lightning.callback import requests_among

    trainer = seams.launching_trainer()
    if trainer is None:
        return
    module = trainer.lightning_module
    session = choose(requests_among(trainer.callbacks), Session.of(module))
    run = session.describe(module, training=True, tokenizer=tokenizers.of_trainer(trainer))
    if is_whole:  # Or else parts were built in the workers, and Lightning leaves those there.
        due = {"init": run.config.init.weights is not None, "tokenizer": True, "precision": upcast}
        session.fix(run, *(fix for fix in due if due[fix]))
    for name, shape in grown.items():
        if (parameter := module.get_parameter(name)).shape != shape:
            parameter.data = parameter.new_empty(shape)
            seen = "The embeddings grew in the workers, for a tokenizer that the parent lacks."
            done = "The parent got the new rows, but its model's config has the old size."
            run.report.add(Finding("tokenizer", "warning", seen, done, "tokenizer.grow_embeddings"))
