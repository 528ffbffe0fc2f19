"""The timetable for a ``LudwigModel``: what is on during each of its calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fixkit import Finding, FixkitError, Session
from fixkit.adapting import Wrapped
from fixkit_ludwig import adapters, llm, seams
from fixkit_ludwig.patching import Overrides
from fixkit_ludwig.preprocessing import Source, storing_whole
from fixkit_ludwig.training import Follower, following

if TYPE_CHECKING:
    from ludwig.api import LudwigModel as Stock
else:
    Stock = object

_ON_RAY = Finding(
    "collate",
    "warning",
    "On Ray the fixes go to the workers with the pickled model. That has not run on a cluster.",
    "Install fixkit on every node. What the workers find is in their own logs.",
    "collate",
)


@dataclass
class _State:
    session: Session
    source: Source | None = None
    calls: int = 0
    training: bool = False
    travels = False


class FixedModel(Overrides, Stock):  # type: ignore[misc]
    """Goes before the class of one ``LudwigModel`` whose model type is ``llm``."""

    _fixkit: _State

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "model":  # Ludwig builds it in the middle of train, and of load.
            _take_up(self)

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        self._fixkit.source = None  # The files may have changed since the last call.
        with _storing(self):
            return super().preprocess(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        follower = Follower()
        self.callbacks: list[Any] = [*self.callbacks, follower]
        try:
            with _call(self, training=True), contextlib.closing(follower):
                return super().train(*args, **kwargs)
        except UnboundLocalError as error:  # Ludwig's clean-up can fail, and hide the cause.
            if isinstance(error.__context__, FixkitError):
                raise error.__context__ from None
            raise
        finally:
            self.callbacks = [other for other in self.callbacks if other is not follower]

    def train_online(self, *args: Any, **kwargs: Any) -> Any:
        with _call(self, training=True), _storing(self), contextlib.ExitStack() as stack:

            def follow(trainer: Any) -> Any:
                def train(run: Callable[..., Any], dataset: Any) -> Any:
                    with following(trainer):
                        return run(dataset)

                stack.enter_context(Wrapped(trainer, "train_online", train))
                return trainer

            if (known := getattr(self, seams.ONLINE_TRAINER)) is not None:
                follow(known)
            else:
                create = Wrapped(self.backend, "create_trainer", lambda new, **k: follow(new(**k)))
                stack.enter_context(create)
            return super().train_online(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with _call(self), _storing(self):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with _call(self), _storing(self):
            return super().predict(*args, **kwargs)

    def collect_activations(self, *args: Any, **kwargs: Any) -> Any:
        with _call(self), _storing(self):
            return super().collect_activations(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with _call(self):
            seen = "LudwigModel.generate tokenizes and pads its strings by itself."
            done = "They are not checked. predict gives the model the prompts that it trained on."
            self._fixkit.session.report.add(Finding("collate", "warning", seen, done, "collate"))
            return super().generate(*args, **kwargs)


def attach(model: Any, session: Session, *, fix_now: bool) -> None:
    """Put the timetable in place, if it is not."""
    if not isinstance(model, FixedModel):
        FixedModel.put_with_state(model, _State(session))
    model._fixkit.session = session
    if model.model is not None:
        settings = model.config_obj
        is_trained = settings.trainer.type != "none" and not adapters.are_configured(settings)
        state = llm.attach(model.model, session, is_trained=is_trained)
        if fix_now:
            state.start_over()
            state.fix_all(model.model, collates=False)


def _storing(model: Any) -> contextlib.AbstractContextManager[None]:
    return storing_whole(model, model._fixkit.session, functools.partial(_source, model))


def _source(model: Any) -> Source:
    state: _State = model._fixkit
    state.source = state.source or Source(model.config_obj)
    return state.source


def _take_up(model: Any) -> None:
    """Attach to the ``LLM``. During a call, fix its base here, before Ray sends copies away."""
    own: _State = model._fixkit
    if model.model is not None:
        state = llm.attach(model.model, own.session)
        if own.calls:
            state.travels = model.backend.BACKEND_TYPE == "ray"
            state.fix_base(model.model, training=own.training)


@contextlib.contextmanager
def _call(model: Any, *, training: bool = False) -> Iterator[None]:
    own: _State = model._fixkit
    report, was_training = own.session.report, own.training
    own.calls, own.training = own.calls + 1, training
    try:
        if model.backend.BACKEND_TYPE == "ray":
            report.add(_ON_RAY)
        _take_up(model)
        yield
    finally:
        own.calls, own.training = own.calls - 1, was_training
        if not own.calls:
            if isinstance(model.model, llm.FixedLLM):
                state = model.model._fixkit
                state.travels = state.rehearsing = False
                if not training or model.config_obj.trainer.type == "none":
                    _say_what_was_idle(own.session)
            report.publish()


def _say_what_was_idle(session: Session) -> None:
    seen = {finding.fix for finding in session.report.findings}
    for fix, text in (
        ("precision", "Nothing is trained."),
        ("collate", "The prompts reached the model as Ludwig would have given them."),
        ("health", "Nothing is trained."),
    ):
        if fix not in seen:
            session.report.add(Finding(fix, "not_needed", text))
