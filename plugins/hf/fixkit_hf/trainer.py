"""The timetable for a transformers ``Trainer``: at this moment, call that hook.

Callbacks never get the trainer, and fire after the model is wrapped and a checkpoint is read. So
the moments are the trainer's own methods, overridden for one instance by giving it a subclass of
its class. Wrappers stored on the instance would form a cycle, and keep a dropped trainer's model
and optimizer in memory until the garbage collector ran.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.trainer_callback import TrainerCallback

from fixkit import Report, Run, Session
from fixkit_hf import facts, seams
from fixkit_hf.accelerator import leave_to_trainer

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


@dataclass
class _State:
    session: Session
    own_optimizer: bool
    prepared: bool = False
    training: bool = False
    checkpoint: str | bool | None = None

    @staticmethod
    def of(trainer: Any, session: Session) -> _State:
        builders = (trainer.create_optimizer, trainer.create_optimizer_and_scheduler)
        return _State(session, any(not b.__module__.startswith("transformers.") for b in builders))


class _Timetable(_Trainer):  # type: ignore[misc]
    """Goes before the trainer's class."""

    _fixkit: _State

    def train(self, *args: Any, **kwargs: Any) -> Any:
        state = self._fixkit
        state.training = True
        state.checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
        try:
            if self.model_init is None:
                _prepare(self, state, training=True)
            return super().train(*args, **kwargs)
        finally:
            state.training, state.checkpoint = False, None
            state.session.report.publish()

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        _prepare(self, self._fixkit, model, training=True)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return _with_precision(self, super().create_optimizer(*args, **kwargs))

    def create_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        return _with_precision(self, super().create_optimizer_and_scheduler(*args, **kwargs))

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        state = self._fixkit
        if state.training:  # train() has just copied the tokenizer's ids into the config.
            state.session.fix(_describe(self, state, self.model, training=True), "tokenizer")
        return _guarded(self, super().get_train_dataloader(*args, **kwargs))

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return _guarded(self, super().get_eval_dataloader(*args, **kwargs))

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return _guarded(self, super().get_test_dataloader(*args, **kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return _evaluating(self, functools.partial(super().evaluate, *args, **kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return _evaluating(self, functools.partial(super().predict, *args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)


class _Reporter(TrainerCallback):
    """Prints the report after the first step, when every fix has met a batch."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._report.publish()


def attach(trainer: Any, session: Session, *, fix_now: bool) -> None:
    """Put the timetable in place, if it is not. If ``fix_now`` fails, the trainer is unchanged."""
    state = trainer._fixkit if isinstance(trainer, _Timetable) else _State.of(trainer, session)
    if fix_now:
        _prepare(trainer, state, training=trainer.train_dataset is not None)
    if isinstance(trainer, _Timetable):
        return
    trainer._fixkit = state
    trainer.__class__ = _with_timetable(trainer.__class__)
    trainer.add_callback(_Reporter(session.report))
    leave_to_trainer(trainer.accelerator)
    session.adopt(trainer)
    session.adopt(trainer.model)


def _prepare(
    trainer: Any, state: _State, model: nn.Module | None = None, *, training: bool
) -> None:
    """Apply the fixes of the model, and the loss fix to any teacher that the trainer holds."""
    run = _describe(trainer, state, trainer.model if model is None else model, training=training)
    # Only a subclass's own optimizer can tell which parameters it leaves out.
    waits = training and state.own_optimizer and not run.optimizers
    state.session.fix(run, "init", "tokenizer", *[] if waits else ["precision"], "loss")
    for name, other in vars(trainer).items():
        if isinstance(other, nn.Module) and name not in ("model", "model_wrapped", "deepspeed"):
            state.session.fix_companion(other, name, beside=run)
    state.prepared = True


def patch_class(trainer_class: Any) -> None:
    """Under ``fixkit run``, attach to every trainer as it is built."""
    construct = trainer_class.__init__

    @functools.wraps(construct)
    def construct_and_attach(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        attach(trainer, Session.of(trainer) or Session(), fix_now=False)

    def load(trainer: Any, model: nn.Module) -> None:
        if not isinstance(trainer, _Timetable):
            session = Session.of(model) or Session()
            known = facts.of_accelerator(trainer.accelerator, [])
            session.fix(session.describe(model, training=False, **known), "init")

    trainer_class.__init__ = construct_and_attach
    seams.before_moving_model(trainer_class, load)


def _with_precision(trainer: Any, optimizer: Any) -> Any:
    state: _State = trainer._fixkit
    if state.own_optimizer:
        before = [parameter.dtype for parameter in trainer.model.parameters()]
        state.session.fix(_describe(trainer, state, trainer.model, training=True), "precision")
        if state.checkpoint and before != [p.dtype for p in trainer.model.parameters()]:
            seams.reload_checkpoint(trainer, state.checkpoint)  # It was rounded to fp16.
    return optimizer


def _guarded(trainer: Any, loader: Any) -> Any:
    state: _State = trainer._fixkit
    if not state.prepared:
        _prepare(trainer, state, training=False)
    run = _describe(trainer, state, trainer.model, training=state.training)
    state.session.wrap_loader(run, facts.working_loader(loader))
    return loader


def _evaluating(trainer: Any, evaluate: functools.partial[Any]) -> Any:
    state: _State = trainer._fixkit
    if state.training:
        return evaluate()
    try:
        _prepare(trainer, state, training=False)
        return evaluate()
    finally:
        state.session.report.publish()


def _describe(trainer: Any, state: _State, model: nn.Module, *, training: bool) -> Run:
    known = facts.of_trainer(trainer, model)
    return state.session.describe(
        model, training=training, resuming=bool(state.checkpoint), **known
    )


@functools.cache
def _with_timetable(cls: type) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (_Timetable, cls), names)


def _blank(cls: type) -> Any:
    return object.__new__(_with_timetable(cls))
