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

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit import Finding, Run, Session
from fixkit.adapting import Parts, on_meta
from fixkit_hf import facts
from fixkit_hf.loop_steps import LoopSteps

_METHODS = ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")
_UNWATCHED = {
    "loss": "So microbatches are not weighted by their targets.",
    "health": "So the first steps are not checked.",
}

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
        self._trained: Callable[[], nn.Module | None] = lambda: None
        self._parts = Parts()

    def prepare(self, accelerator: Any, objects: Sequence[Any], call: Callable[[], Any]) -> Any:
        parts = self._parts
        models = [item for item in objects if isinstance(item, nn.Module)]
        parts.add(item for item in objects if not isinstance(item, DataLoader))
        parts.from_meta.update(filter(on_meta, models))
        run = self._fix_models(accelerator, objects)
        self.busy = True
        try:
            result = call()
        finally:
            self.busy = False
        parts.set_up.update(models)
        prepared = result if isinstance(result, tuple) else [result]
        parts.add(item for item in prepared if isinstance(item, DataLoader))
        if self._session is not None and run is not None:
            for loader in parts.all(DataLoader):
                self._session.wrap_loader(run, facts.working_loader(loader))
        return result

    def watch(self, accelerator: Any) -> None:
        """Start to watch the steps, at the first one: by then a checkpoint has been read."""
        session, model = self._session, self._trained()
        if session is None or self.steps.started:
            return
        if model is None or not (optimizers := self._parts.optimizers_of(model)):
            seen = "No optimizer of the model went through accelerator.prepare."
            for fix, lost in _UNWATCHED.items():
                if getattr(session.config, fix).enabled:
                    session.report.add(Finding(fix, "warning", seen, f"{lost} Prepare it.", fix))
            session.report.publish()
            return
        known = facts.of_accelerator(accelerator, optimizers)
        run = session.describe(
            model,
            training=True,
            wrapped=known["sharding"] != "none",
            companions=self._companions(model),
            **known,
        )
        self.steps.start(session, run)

    def _fix_models(self, accelerator: Any, objects: Sequence[Any]) -> Run | None:
        parts = self._parts
        if (main := parts.main()) is None:
            return None
        if self._session is None:
            self._session = Session.of(main) or Session()
            atexit.register(self._session.report.publish)  # For a loop that takes no step.
        session, trained = self._session, parts.trained()

        known = facts.of_accelerator(accelerator, parts.all(Optimizer))
        run = session.describe(
            main,
            training=True if trained else None,
            wrapped=main in parts.set_up and known["sharding"] != "none",
            tokenizer=parts.tokenizer(main, *(o for o in objects if isinstance(o, DataLoader))),
            companions=self._companions(main),
            **known,
        )
        fixes = ("init", "tokenizer", "precision", "loss")
        session.fix(run, *(fix for fix in fixes if parts.is_due(fix, run)))
        new = [item for item in objects if isinstance(item, Optimizer)]
        if new and trained:
            self.steps.stop()
            self._trained = weakref.ref(main)
        for optimizer in new:
            optimizer.register_step_post_hook(self._publish_unless_watched)
        return run

    def _companions(self, main: nn.Module) -> list[tuple[str, nn.Module]]:
        trained = self._parts.trained()
        others = (model for model in self._parts.all(nn.Module) if model is not main)
        return [(f"model {i}" if m in trained else "teacher", m) for i, m in enumerate(others, 2)]

    def _publish_unless_watched(self, *hook_arguments: object) -> None:
        """For a loop that never calls ``accelerator.backward``."""
        if self._session is not None and not self.steps.started:
            self._session.report.publish()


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
        with accumulate(accelerator, *models), loop.steps.microbatch(*models):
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
