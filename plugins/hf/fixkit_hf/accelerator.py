"""The timetable for a hand-written loop under ``fixkit run``: all happens in ``prepare``.

Models, optimizers and loaders can arrive in any order, in one call or in several.
"""

from __future__ import annotations

import atexit
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit import Finding, Run, Session
from fixkit_hf import facts

_loops: weakref.WeakKeyDictionary[Any, _Loop | None] = weakref.WeakKeyDictionary()


class _Loop:
    """What one accelerator has been given so far. It keeps none of it alive."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._given: list[weakref.ref[Any]] = []

    def prepare(
        self, accelerator: Any, prepare: Any, objects: Sequence[Any], **options: Any
    ) -> Any:
        earlier = self._all(nn.Module)
        self._remember(objects, (nn.Module, Optimizer))
        run = self._fix_models(accelerator, objects, earlier)
        result = prepare(accelerator, *objects, **options)
        self._remember(result if len(objects) > 1 else [result], (DataLoader,))
        if self._session is not None and run is not None:
            for loader in self._all(DataLoader):
                self._session.wrap_loader(run, facts.working_loader(loader))
        return result

    def _fix_models(
        self, accelerator: Any, objects: Sequence[Any], earlier: Sequence[nn.Module]
    ) -> Run | None:
        models = self._all(nn.Module)
        if not models:
            return None
        known = facts.of_accelerator(accelerator, self._all(Optimizer))
        held = {id(p) for o in known["optimizers"] for g in o.param_groups for p in g["params"]}
        trained = [m for m in models if any(id(p) in held for p in m.parameters())]
        main = (trained or models)[0]
        session = self._session_for(main)
        loaders = [*self._all(DataLoader), *(o for o in objects if isinstance(o, DataLoader))]
        tokenizers = (facts.tokenizer_of(loader.collate_fn) for loader in loaders)
        run = session.describe(
            main,
            training=True if trained else None,
            wrapped=main in earlier and known["sharding"] != "none",
            tokenizer=next((t for t in tokenizers if t is not None), None),
            **known,
        )
        # Until an optimizer holds the model it may be a teacher, which init.weights is not for.
        is_empty = any(parameter.is_meta for parameter in main.parameters())
        waits = not trained and not is_empty and session.config.init.weights is not None
        session.report.add(_WAITING if waits else _NOT_WAITING)
        session.fix(run, *() if waits else ["init"], "tokenizer", "precision", "loss")
        for place, other in enumerate(models, 1):
            if other is not main:
                name = f"model {place}" if other in trained else "teacher"
                session.fix_companion(other, name, beside=run)
        for optimizer in objects:
            if isinstance(optimizer, Optimizer):
                optimizer.register_step_post_hook(lambda *_: session.report.publish())
        return run

    def _session_for(self, model: nn.Module) -> Session:
        if self._session is None:
            self._session = Session.of(model) or Session()
            atexit.register(self._session.report.publish)  # For a loop that takes no step.
        return self._session

    def _remember(self, objects: Sequence[Any], kinds: tuple[type, ...]) -> None:
        for item in objects:
            if isinstance(item, kinds) and not any(ref() is item for ref in self._given):
                self._given.append(weakref.ref(item))

    def _all(self, kind: type) -> list[Any]:
        return [item for ref in self._given if isinstance(item := ref(), kind)]


_WAITING = Finding(
    "init",
    "warning",
    "No optimizer has been prepared for the model, so it may be a teacher.",
    "init.weights is loaded once one is; without one, call fixkit.load_weights.",
    "init.weights",
    topic="waiting for an optimizer",
)
_NOT_WAITING = Finding("init", "not_needed", "The model has its weights.", topic=_WAITING.topic)


def leave_to_trainer(accelerator: Any) -> None:
    """A trainer's own accelerator needs no timetable besides the trainer's."""
    _loops[accelerator] = None


def patch_class(accelerator_class: Any) -> None:
    """Under ``fixkit run``, apply the fixes to what any accelerator prepares."""
    prepare = accelerator_class.prepare

    @functools.wraps(prepare)
    def fix_and_prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
        loop = _loops.setdefault(accelerator, _Loop())
        if loop is None:
            return prepare(accelerator, *objects, **options)
        return loop.prepare(accelerator, prepare, objects, **options)

    accelerator_class.prepare = fix_and_prepare
