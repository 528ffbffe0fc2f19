"""The timetable for a transformers ``Trainer``: at this moment, call that hook.

Callbacks never get the trainer, and fire after the model is wrapped and a checkpoint is read. So
the moments are the trainer's own methods.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.trainer_callback import TrainerCallback

from fixkit import Finding, Run, Session, Steps
from fixkit.adapting import Method, on_meta, rereading_if_cast
from fixkit_hf import facts, seams
from fixkit_hf.accelerator import leave_to_trainer
from fixkit_hf.backward import watched_step
from fixkit_hf.overrides import Around, Disguised, own_method


@dataclass
class _State:
    session: Session
    prepared: bool = False
    training: bool = False
    checkpoint: str | bool | None = None
    steps: Steps | None = None

    def stop_watching(self) -> None:
        steps, self.steps = self.steps, None
        if steps is not None:
            steps.close()


def _train(trainer: Any, train: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    state.training = True
    state.checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
    try:
        if trainer.model_init is None:
            _prepare(trainer, state, trainer.model, training=True)
        return train(*args, **kwargs)
    except Exception as error:
        if state.steps is not None:
            state.steps.on_error(error)
        raise
    finally:
        state.training, state.checkpoint = False, None
        state.stop_watching()
        state.session.report.publish()


def _training_step(trainer: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    call = functools.partial(step, *args, **kwargs)
    if not state.training:
        return call()
    if state.steps is None:
        run = _describe(trainer, state, trainer.model, training=True)
        state.steps = state.session.watch_steps(run)
    num_items = args[2] if len(args) > 2 else kwargs.get("num_items_in_batch")
    return watched_step(trainer, state.steps, num_items, call)


def _new_model(trainer: Any, model_init: Method, /, *args: Any, **kwargs: Any) -> Any:
    model = model_init(*args, **kwargs)
    _prepare(trainer, trainer._fixkit, model, training=True)
    return model


def _new_optimizer(trainer: Any, create: Method, /, *args: Any, **kwargs: Any) -> Any:
    optimizer = create(*args, **kwargs)
    state: _State = trainer._fixkit
    if _builds_own_optimizer(trainer):
        reread = functools.partial(seams.reload_checkpoint, trainer, state.checkpoint or False)
        with rereading_if_cast(trainer.model, reread if state.checkpoint else None):
            state.session.fix(_describe(trainer, state, trainer.model, training=True), "precision")
    return optimizer


def _new_loader(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    return _guarded(trainer, functools.partial(get_loader, *args, **kwargs), training=False)


def _guarded(trainer: Any, get_loader: Method, *, training: bool) -> Any:
    state: _State = trainer._fixkit
    if not state.prepared:
        _prepare(trainer, state, trainer.model, training=False)
    run = _describe(trainer, state, trainer.model, training=state.training)
    loader = get_loader()
    state.session.wrap_loader(run, facts.working_loader(loader), training=training)
    return loader


def _new_train_loader(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    if state.training:  # train() has just copied the tokenizer's ids into the config.
        state.session.fix(_describe(trainer, state, trainer.model, training=True), "tokenizer")
    return _guarded(trainer, functools.partial(get_loader, *args, **kwargs), training=True)


def _evaluate(trainer: Any, evaluate: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    if state.training:
        return evaluate(*args, **kwargs)
    try:
        _prepare(trainer, state, trainer.model, training=False)
        return evaluate(*args, **kwargs)
    finally:
        state.session.report.publish()


class _Timetable(Disguised):
    train = Around(_train)
    training_step = Around(_training_step)
    call_model_init = Around(_new_model)
    create_optimizer = Around(_new_optimizer)
    create_optimizer_and_scheduler = Around(_new_optimizer)
    get_train_dataloader = Around(_new_train_loader)
    get_eval_dataloader = Around(_new_loader)
    get_test_dataloader = Around(_new_loader)
    _get_dataloader = Around(seams.loader_with_columns)
    evaluate = Around(_evaluate)
    predict = Around(_evaluate)


class _Events(TrainerCallback):
    def __init__(self, state: _State) -> None:
        self._state = state

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._state.stop_watching()  # The search for a batch size starts over within train().

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        report = self._state.session.report
        if self._state.steps is not None:
            self._state.steps.after_update()
        elif not self._state.training:
            seen = (
                "Training did not start at trainer.train(), so the model was not prepared for it."
            )
            report.add(Finding("precision", "warning", seen, "Call that method.", "precision"))
        report.publish()


def attach(trainer: Any, session: Session, *, fix_now: bool) -> None:
    """Put the timetable in place, if it is not. If ``fix_now`` fails, the trainer is unchanged."""
    attached = isinstance(trainer, _Timetable)
    state = trainer._fixkit if attached else _State(session)
    if fix_now:
        _prepare(trainer, state, trainer.model, training=trainer.train_dataset is not None)
    if not attached:
        session.report.add(*seams.moved(trainer, session.config))
        trainer._fixkit = state
        _Timetable.put_on(trainer)
        trainer.add_callback(_Events(state))
        leave_to_trainer(trainer.accelerator)
        session.adopt(trainer)
        session.adopt(trainer.model)


def patch_class(trainer_class: Any) -> None:
    """Under ``fixkit run``, attach to every trainer as it is built."""
    construct = trainer_class.__init__

    @functools.wraps(construct)
    def construct_and_attach(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        attach(trainer, Session.of(trainer) or Session(), fix_now=False)

    def load_if_meta(trainer: Any, model: nn.Module) -> None:
        if on_meta(model):
            session = Session.of(model) or Session()
            known = facts.of_accelerator(trainer.accelerator, [])
            session.fix(session.describe(model, **known), "init")

    trainer_class.__init__ = construct_and_attach
    seams.before_moving_model(trainer_class, load_if_meta)


def _prepare(trainer: Any, state: _State, model: nn.Module, *, training: bool) -> None:
    run = _describe(trainer, state, model, training=training)
    # Only the user's own optimizer can tell which parameters it leaves out.
    waits = training and not run.optimizers and _builds_own_optimizer(trainer)
    state.session.fix(run, "init", "tokenizer", *[] if waits else ["precision"], "loss")
    state.prepared = True


def _describe(trainer: Any, state: _State, model: nn.Module, *, training: bool) -> Run:
    known = facts.of_trainer(trainer, model)
    resuming = bool(state.checkpoint)
    return state.session.describe(model, training=training, resuming=resuming, **known)


def _builds_own_optimizer(trainer: Any) -> bool:
    names = ("create_optimizer", "create_optimizer_and_scheduler")
    methods = (own_method(trainer, name) for name in names if hasattr(trainer, name))
    homes = (getattr(method, "__module__", None) for method in methods)
    return any(home != "transformers.trainer" for home in homes)
