"""Keeps the parent's copy of the model in sync with those of its spawned or forked workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit import Finding, Session
from fixkit.adapting import postpone
from fixkit_lightning import describe, private_api
from fixkit_lightning.choice import Request, choose, requests_among


@dataclass
class Parent:
    """What a process knows of a model, and a spawned one would not.

    Attributes:
        request: Holds the session that the model has.
        is_materialized: Whether it is built, and not on the meta device.
    """

    request: Request
    is_materialized: bool

    @staticmethod
    def of(module: nn.Module) -> Parent:
        """Describe ``module`` as this process knows it."""
        return Parent(Request(Session.of(module)), describe.is_materialized(module))

    def has_loaded(self, session: Session) -> bool:
        """Whether ``init.weights`` went into the model, which may have been trained since."""
        earlier = self.request.session
        before = earlier is not None and earlier.config.init.weights is not None
        return before and self.is_materialized and session.config.init.weights is not None


class SyncParentModel:
    """Part of a worker's results, which the parent unpickles before it loads the trained weights.

    Unpickling it fixes the parent's model as the worker's was fixed. Otherwise that load would fail
    on grown embeddings, round to fp16, or do nothing on the meta device. Make it before any fix.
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
    trainer = private_api.launching_trainer()
    if trainer is None:
        return
    module = trainer.lightning_module
    session = choose(requests_among(trainer.callbacks), Request(Session.of(module)))
    run = session.describe(module, training=True, tokenizer=describe.find_tokenizer(trainer))
    run.needs = ["tokenizer.grow_embeddings"] if grown else []
    if is_whole:  # Or else parts were built in the workers, and Lightning leaves those there.
        # The parent does not train, so it needs only what the workers' weights depend on.
        settings = run.config.init
        unneeded = {"init": settings.enabled and settings.weights is None, "precision": not upcast}
        run = postpone(run, *(stage for stage in unneeded if unneeded[stage]))
        session.fix(run, "init", "tokenizer", "precision")
    for name, shape in grown.items():
        if (parameter := module.get_parameter(name)).shape != shape:
            parameter.data = parameter.new_empty(shape)
            seen = "The embeddings grew in the workers, for a tokenizer that the parent lacks."
            done = "The parent got the new embeddings, but its model's config has the old size."
            run.report.add(Finding("tokenizer", "warning", seen, done, "tokenizer.grow_embeddings"))
