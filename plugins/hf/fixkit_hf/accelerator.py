"""The timetable for a hand-written loop under ``fixkit run``: all happens in ``prepare``.

Models, optimizers and loaders can arrive in any order, in one call or in several.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit import Finding, Run, Session
from fixkit_hf import facts
from fixkit_hf.loop_steps import LoopSteps

_METHODS = ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")

_loops: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()


class _Loop:
    """What one accelerator has been given so far. It keeps none of it alive.

    Attributes:
        busy: Whether calls are Accelerate's own, or a trainer's, and so to be left alone.
    """

    def __init__(self) -> None:
        self.busy = False
        self.steps = LoopSteps()
        self._session: Session | None = None
        self._trained: weakref.ref[nn.Module] | None = None
        self._given: list[weakref.ref[Any]] = []

    def prepare(self, accelerator: Any, objects: Sequence[Any], call: Callable[[], Any]) -> Any:
        earlier = self._all(nn.Module)
        self._remember(objects, (nn.Module, Optimizer))
        run = self._fix_models(accelerator, objects, earlier)
        self.busy = True
        try:
            result = call()
        finally:
            self.busy = False
        self._remember(result if isinstance(result, tuple) else [result], (DataLoader,))
        if self._session is not None and run is not None:
            for loader in self._all(DataLoader):
                self._session.wrap_loader(run, facts.working_loader(loader))
        return result

    def watch(self, accelerator: Any) -> None:
        """Start to watch the steps, at the first one: by then a checkpoint has been read."""
        model = self._trained and self._trained()
        if self._session is None or model is None or self.steps.started:
            return
        optimizers = [optimizer for optimizer in self._all(Optimizer) if _holds(optimizer, model)]
        known = facts.of_accelerator(accelerator, optimizers)
        wrapped = known["sharding"] != "none"
        if optimizers:
            run = self._session.describe(model, training=True, wrapped=wrapped, **known)
            self.steps.start(self._session, run)

    def _fix_models(
        self, accelerator: Any, objects: Sequence[Any], earlier: Sequence[nn.Module]
    ) -> Run | None:
        models, optimizers = self._all(nn.Module), self._all(Optimizer)
        if not models:
            return None
        # The run is about the model of the newest optimizer, as in a loop over trials.
        new = [item for item in objects if isinstance(item, Optimizer)]
        trained = [m for o in (*new, *reversed(optimizers)) for m in models if _holds(o, m)]
        main = (trained or models)[0]
        if self._session is None:
            self._session = Session.of(main) or Session()
            atexit.register(self._session.report.publish)  # For a loop that takes no step.
        session = self._session

        known = facts.of_accelerator(accelerator, optimizers)
        loaders = [*self._all(DataLoader), *(o for o in objects if isinstance(o, DataLoader))]
        tokenizers = (facts.tokenizer_of(loader.collate_fn) for loader in reversed(loaders))
        others = [model for model in models if model is not main]
        names = [f"model {i}" if m in trained else "teacher" for i, m in enumerate(others, 2)]
        run = session.describe(
            main,
            training=True if trained else None,
            wrapped=main in earlier and known["sharding"] != "none",
            tokenizer=next((t for t in tokenizers if t is not None), None),
            companions=list(zip(names, others, strict=True)),
            **known,
        )
        waiting = _waiting_for_an_optimizer(run)
        session.fix(
            run, *(f for f in ("init", "tokenizer", "precision", "loss") if f not in waiting)
        )
        if new and trained:
            self.steps.stop()
            self._trained = weakref.ref(main)
        for optimizer in new:  # For a loop that never calls accelerator.backward.
            optimizer.register_step_post_hook(
                lambda *_: self.steps.started or session.report.publish()
            )
        return run

    def _remember(self, objects: Sequence[Any], kinds: tuple[type, ...]) -> None:
        for item in objects:
            if isinstance(item, kinds) and not any(ref() is item for ref in self._given):
                self._given.append(weakref.ref(item))

    def _all(self, kind: type) -> list[Any]:
        return [item for ref in self._given if isinstance(item := ref(), kind)]


def _holds(optimizer: Optimizer, model: nn.Module) -> bool:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(parameter) in held for parameter in model.parameters())


def _waiting_for_an_optimizer(run: Run) -> list[str]:
    """Report and return the fixes that must wait: until then the model may be a teacher."""
    parameters = list(run.model.parameters())
    pending = {
        "init": run.config.init.weights is not None and not any(p.is_meta for p in parameters),
        # Across ranks it cannot wait, since the model is about to be wrapped.
        "precision": run.sharding == "none"
        and any(p.requires_grad and p.dtype == torch.float16 for p in parameters),
    }
    waiting = []
    for fix, is_pending in pending.items():
        if is_pending and not run.training and getattr(run.config, fix).enabled:
            waiting.append(fix)
            seen = "No optimizer has been prepared for the model, so it may be a teacher."
            done = "This fix runs once one is."
            run.report.add(Finding(fix, "warning", seen, done, fix, topic="waiting"))
        else:
            run.report.add(Finding(fix, "not_needed", "Nothing waits.", topic="waiting"))
    return waiting


def leave_to_trainer(accelerator: Any) -> None:
    """A trainer's own accelerator needs no timetable besides the trainer's."""
    _loops.setdefault(accelerator, _Loop()).busy = True


def patch_class(accelerator_class: Any) -> None:
    """Under ``fixkit run``, apply the fixes to what any accelerator prepares."""
    for name in _METHODS:
        setattr(accelerator_class, name, _with_fixes(getattr(accelerator_class, name)))
    accumulate, backward = accelerator_class.accumulate, accelerator_class.backward

    @functools.wraps(accumulate)
    @contextlib.contextmanager
    def watched_accumulate(accelerator: Any, *models: Any) -> Iterator[None]:
        loop = _loops.setdefault(accelerator, _Loop())
        loop.watch(accelerator)
        with accumulate(accelerator, *models), loop.steps.microbatch():
            yield

    @functools.wraps(backward)
    def watched_backward(accelerator: Any, loss: Any, **kwargs: Any) -> None:
        loop = _loops.setdefault(accelerator, _Loop())
        loop.watch(accelerator)
        loop.steps.backward(accelerator, loss, lambda new: backward(accelerator, new, **kwargs))

    accelerator_class.accumulate, accelerator_class.backward = watched_accumulate, watched_backward


def _with_fixes(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def fix_and_prepare(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, accelerator, *args, **kwargs)
        loop = _loops.setdefault(accelerator, _Loop())
        return call() if loop.busy else loop.prepare(accelerator, [*args, *kwargs.values()], call)

    return fix_and_prepare
