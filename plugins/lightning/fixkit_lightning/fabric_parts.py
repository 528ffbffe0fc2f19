"""What a ``Fabric`` has been given so far, and what follows from it. Nothing is kept alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit import Finding, Run, Session
from fixkit_lightning import facts, tokenizers


class Parts:
    """Models, optimizers and loaders, in their order of arrival.

    Attributes:
        set_up: The models that Fabric has wrapped.
        from_meta: The models that came on the meta device, on any rank.
        restored: The modules that ``fabric.load`` has read a checkpoint into.
    """

    def __init__(self) -> None:
        self.set_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.restored: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.from_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._given: list[weakref.ref[Any]] = []

    def add(self, items: Iterable[object]) -> None:
        """Take note of the models, optimizers and loaders among ``items``."""
        for item in items:
            is_new = not any(reference() is item for reference in self._given)
            if is_new and isinstance(item, nn.Module | Optimizer | DataLoader):
                self._given.append(weakref.ref(item))

    def all(self, kind: type) -> list[Any]:
        """Return those of one kind."""
        return [item for reference in self._given if isinstance(item := reference(), kind)]

    def trained(self) -> list[nn.Module]:
        """Return the models that an optimizer holds, those of the newest first."""
        optimizers, models = reversed(self.all(Optimizer)), self.all(nn.Module)
        return list(dict.fromkeys(m for each in optimizers for m in models if _holds(each, m)))

    def main(self) -> nn.Module | None:
        """Return the model that the run is about."""
        return next(iter(self.trained() or self.all(nn.Module)), None)

    def describe(self, session: Session, strategy: Any, model: nn.Module) -> Run:
        """Return the run of ``model``. Beside one that is trained, any other is a teacher."""
        trained = self.trained()
        is_teacher = bool(trained) and model not in trained
        teachers = [other for other in self.all(nn.Module) if other not in trained]
        known = facts.of_strategy(strategy, strategy.precision)
        wrapped = model in self.set_up and known["sharding"] != "none"
        return session.describe(
            model,
            name="teacher" if is_teacher else "",
            companions=[("teacher", other) for other in teachers if model in trained],
            training=True if model in trained else None,
            optimizers=[each for each in self.all(Optimizer) if _holds(each, model)],
            tokenizer=tokenizers.held_by(model, *reversed(self.all(DataLoader))),
            wrapped=wrapped,
            materializes=known["sharding"] == "fsdp" and not wrapped,
            resuming=model in self.restored,
            **known,
        )

    def is_due(self, fix: str, run: Run) -> bool:
        """Whether a fix may run now. Some wait for an optimizer, and the report says so."""
        if run.name:  # Across ranks precision cannot wait: the model is about to be wrapped.
            due = {"init": run.config.init.weights is None, "precision": run.sharding != "none"}
            return due.get(fix, fix == "loss")
        if fix == "init" and run.config.init.weights is not None:
            if run.resuming:
                seen = "The script has loaded a checkpoint, so init.weights is not read again."
                run.report.add(Finding("init", "not_needed", seen, topic="waiting"))
                return False
            waits = run.model not in self.from_meta
        elif fix == "precision":
            half = (p.requires_grad and p.dtype == torch.float16 for p in run.model.parameters())
            waits = run.sharding == "none" and any(half)
        else:
            return True
        if waits and not run.training and getattr(run.config, fix).enabled:
            seen = "No optimizer has been set up for the model, so it may be a teacher."
            done = "This fix runs once one is."
            run.report.add(Finding(fix, "warning", seen, done, fix, topic="waiting"))
            return False
        run.report.add(Finding(fix, "not_needed", "Nothing waits.", topic="waiting"))
        return True


def _holds(optimizer: Optimizer, model: nn.Module) -> bool:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(parameter) in held for parameter in model.parameters())
