"""Tracks the objects of a hand-written loop, and postpones the fixes that need more of them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit.adapting.lookup import tokenizer_of
from fixkit.common.ddp import skips_sync, uses_join
from fixkit.common.distributed import is_initialized
from fixkit.common.hooks import TransientHook
from fixkit.common.optimizers import holds
from fixkit.report.finding import Finding, Status
from fixkit.run import Run


def postpone(run: Run, *stages: str) -> Run:
    """Return a copy of ``run`` on which the built-in fixes of these stages change nothing.

    With it an adapter can call every hook in order, even if one fix has to wait. The stages can be
    ``init``, ``tokenizer`` and ``precision``.
    """
    tokenizer = None if "tokenizer" in stages else run.tokenizer
    called_again = tuple(dict.fromkeys([*run.called_again, *stages]))
    return dataclasses.replace(run, called_again=called_again, tokenizer=tokenizer)


class Passes(TransientHook):
    """Describes a script's own backward passes. As a hook of DDP's, it sees which will sync."""

    def __init__(self) -> None:
        self._no_sync: bool | None = None

    def follow(self, wrapper: nn.Module) -> None:
        """Hook the DDP wrapper that ``wrapper`` is or holds, if it spans all ranks."""
        for module in wrapper.modules():
            if not isinstance(module, nn.parallel.DistributedDataParallel):
                continue
            is_new = self not in module._forward_hooks.values()
            if is_new and module.process_group is distributed.group.WORLD:
                module.register_forward_hook(self)

    def __call__(self, ddp: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._no_sync = None if uses_join(ddp) else skips_sync(ddp)

    def next(self, *, is_plain: bool) -> dict[str, Any]:
        """Return the keyword arguments of ``Steps.before_backward`` for the pass that comes now.

        ``is_plain`` says that one model is trained, and that ``backward`` gets only the loss.
        """
        no_sync, self._no_sync = self._no_sync, None
        is_alone = not is_initialized() or distributed.get_world_size() == 1
        can_follow = is_plain and (is_alone or no_sync is not None)
        return {"share": 1.0 if can_follow else None, "no_sync": bool(no_sync)}


class Parts:
    """A loop's models, optimizers and loaders, added in any order and held by weak reference.

    Attributes:
        set_up: The models that the framework has wrapped. The adapter adds them.
        from_meta: The models that were on the meta device, on any rank. The adapter adds them.
        restored: The modules that a checkpoint has been loaded into. The adapter adds them.
    """

    def __init__(self) -> None:
        self.set_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.restored: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.from_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._calls: list[list[weakref.ref[Any]]] = []

    def add(self, items: Iterable[object]) -> None:
        """Record the models, optimizers and loaders among the arguments of one call."""
        kinds = (nn.Module, Optimizer, DataLoader)
        known = {id(item) for item in self.all(object)}
        new = {id(item): item for item in items if isinstance(item, kinds)}
        self._calls = [call for call in self._calls if any(ref() is not None for ref in call)]
        self._calls.append([weakref.ref(item) for key, item in new.items() if key not in known])

    def all(self, kind: type, *, newest_first: bool = False) -> list[Any]:
        """Return those of one kind. Those of one call are always in the order given."""
        calls = reversed(self._calls) if newest_first else self._calls
        items = (reference() for call in calls for reference in call)
        return [item for item in items if item is not None and isinstance(item, kind)]

    def optimizers_of(self, model: nn.Module) -> list[Optimizer]:
        """Return the optimizers that hold the model."""
        return [optimizer for optimizer in self.all(Optimizer) if holds(optimizer, model)]

    def trained(self) -> list[nn.Module]:
        """Return the models that an optimizer holds, those of the newest first."""
        optimizers = self.all(Optimizer, newest_first=True)
        models = self.all(nn.Module)
        return list(dict.fromkeys(m for each in optimizers for m in models if holds(each, m)))

    def main(self) -> nn.Module | None:
        """Return the run's main model: the newest optimizer's, if there is one."""
        return next(iter(self.trained() or self.all(nn.Module)), None)

    def tokenizer(self, model: nn.Module, *loaders: object) -> Any:
        """Return the tokenizer of the model, of these loaders, or of those that came before."""
        return tokenizer_of(model, *loaders, *self.all(DataLoader, newest_first=True))

    def is_due(self, fix: str, run: Run) -> bool:
        """Whether a built-in fix may run now. If it waits for an optimizer, the report says so."""
        if run.name:  # A teacher. Across ranks precision cannot wait: it is about to be wrapped.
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
            # A script that only evaluates needs no upcast. But the user has asked for the weights.
            status: Status = "warning" if fix == "init" else "not_needed"
            run.report.add(Finding(fix, status, seen, done, fix, topic="waiting"))
            return False
        run.report.add(Finding(fix, "not_needed", "No fix is waiting.", topic="waiting"))
        return True
