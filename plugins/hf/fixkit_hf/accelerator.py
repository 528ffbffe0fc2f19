"""Event handlers for a hand-written Accelerate loop under ``fixkit run``.

Models, optimizers and loaders can be prepared in any order, in one call or in several.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import wrapt
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fixkit import Finding, Run, Session
from fixkit.adapting import Method, Parts, on_meta, postpone
from fixkit_hf import describe, private_api
from fixkit_hf.loop_steps import LoopSteps

_PREPARE_METHODS = ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")
_EARLY_STAGES = ("init", "tokenizer", "precision")
_UNWATCHED = {
    "loss": "So microbatches are not token-weighted.",
    "health": "So the first steps are not checked.",
}

_hooks: weakref.WeakKeyDictionary[Any, AcceleratorHooks] = weakref.WeakKeyDictionary()


class AcceleratorHooks:
    """Follows one accelerator. It keeps none of the prepared objects alive.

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
        """Fix the models among ``objects``, let Accelerate prepare them, and wrap the loaders."""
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
        self.steps.note_replicas(item for item in prepared if isinstance(item, nn.Module))
        parts.add(item for item in prepared if isinstance(item, DataLoader))
        if self._session is not None and run is not None:
            for loader in parts.all(DataLoader):
                self._session.wrap_loader(run, private_api.inner_loader(loader))
        return result

    def watch(self, accelerator: Any) -> None:
        """Start to watch the steps, at the first one: by then a checkpoint has been loaded."""
        session, model = self._session, self._trained()
        if session is None or self.steps.started:
            return
        if model is None or not (optimizers := self._parts.optimizers_of(model)):
            seen = "No optimizer of the model went through accelerator.prepare."
            for fix, lost in _UNWATCHED.items():
                if getattr(session.config, fix).enabled:
                    done = f"{lost} Prepare it."
                    session.report.add(Finding(fix, "not_needed", seen, done, fix, "no optimizer"))
            session.report.publish()
            return
        known = describe.of_accelerator(accelerator, optimizers)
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
            atexit.register(self._session.report.close)  # Its optimizers may be gone by then.
        session, trained = self._session, parts.trained()
        own = Session.of(main)
        if trained and own is not None and own is not session and own.config_given:
            session.config = own.config  # The session began with another model, such as a teacher.

        known = describe.of_accelerator(accelerator, parts.all(Optimizer))
        run = session.describe(
            main,
            training=True if trained else None,
            wrapped=main in parts.set_up and known["sharding"] != "none",
            tokenizer=parts.tokenizer(main, *(o for o in objects if isinstance(o, DataLoader))),
            datasets=parts.all(DataLoader),
            companions=self._companions(main),
            **known,
        )
        waiting = [stage for stage in _EARLY_STAGES if not parts.is_due(stage, run)]
        session.fix(postpone(run, *waiting))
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
    """Leave a trainer's own accelerator alone: the trainer's event handlers cover it."""
    _hooks_of(accelerator).busy = True


def patch_class(accelerator_class: Any) -> None:
    """Under ``fixkit run``, apply the fixes to what any accelerator prepares."""
    for name in _PREPARE_METHODS:
        wrapt.wrap_function_wrapper(accelerator_class, name, _prepare)
    wrapt.wrap_function_wrapper(accelerator_class, "accumulate", _accumulate)
    wrapt.wrap_function_wrapper(accelerator_class, "backward", _backward)


def _prepare(prepare: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
    hooks, call = _hooks_of(accelerator), functools.partial(prepare, *args, **kwargs)
    return call() if hooks.busy else hooks.prepare(accelerator, [*args, *kwargs.values()], call)


@contextlib.contextmanager
def _accumulate(accumulate: Method, accelerator: Any, models: Any, kwargs: Any) -> Iterator[None]:
    hooks = _hooks_of(accelerator)
    hooks.watch(accelerator)
    with hooks.steps.microbatch(*models), accumulate(*models, **kwargs):
        yield


def _backward(backward: Method, accelerator: Any, args: Any, kwargs: Any) -> None:
    def watched(loss: Any, **options: Any) -> None:
        hooks = _hooks_of(accelerator)
        hooks.watch(accelerator)
        hooks.steps.backward(accelerator, loss, functools.partial(backward, **options))

    watched(*args, **kwargs)


def _hooks_of(accelerator: Any) -> AcceleratorHooks:
    if accelerator not in _hooks:
        _hooks[accelerator] = AcceleratorHooks()
    return _hooks[accelerator]
