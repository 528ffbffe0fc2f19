"""Event handlers for a transformers ``Trainer``. ``TrainerHooks`` lists them.

Callbacks never get the trainer, and fire after the model is wrapped and a checkpoint is loaded. So
the events are calls of the trainer's own methods.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import wrapt
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_callback import TrainerCallback

from fixkit import Finding, Run, Session, Steps
from fixkit.adapting import (
    Method,
    SplitBatch,
    on_meta,
    postpone,
    rereading_if_cast,
    safety_net,
    without_guard,
)
from fixkit_hf import causes, checkpoints, describe, evaluation, private_api
from fixkit_hf.accelerator import leave_to_trainer
from fixkit_hf.apart import LoaderApart, can_evaluate_apart, can_train_apart, parts_of
from fixkit_hf.backward import own_weighting, watched_step
from fixkit_hf.overrides import TransparentSubclass, WrappedMethod, unpatched_method


@dataclass
class _State:
    """What the handlers of one trainer share. It is kept in ``trainer._fixkit``."""

    session: Session
    prepared: bool = False
    training: bool = False
    checkpoint: str | bool | None = None
    steps: Steps | None = None
    microbatches: int = 0
    train_apart: LoaderApart | None = None
    eval_apart: LoaderApart | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "train_apart": None, "eval_apart": None}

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
        result = train(*args, **kwargs)
        if trainer.args.save_strategy == "no":  # No save has seen whether the embeddings grew.
            checkpoints.plan(trainer)
        if trainer.state.global_step == 0 and state.session.config.health.enabled:
            with safety_net(state.session.report.add, "health", "the check of the training set"):
                state.session.report.add(*filter(None, [causes.empty_training_set(trainer)]))
        return result
    except Exception as error:
        if state.steps is not None:
            state.steps.on_error(error)
        _explain(trainer, error)
        raise
    finally:
        state.training, state.checkpoint = False, None
        state.stop_watching()
        state.session.report.publish()


def _training_step(trainer: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    call = _on_parts(trainer, state.train_apart, "training_step", step, args, kwargs)
    if not state.training:
        return call()
    if state.steps is None:
        run = _describe(trainer, state, trainer.model, training=True)
        run.own_weighting = own_weighting(trainer)
        state.steps = state.session.watch_steps(run)
        evaluation.check(trainer, run, batch=args[1] if len(args) > 1 else kwargs.get("inputs"))
        checkpoints.plan(trainer)
    num_items = args[2] if len(args) > 2 else kwargs.get("num_items_in_batch")
    return watched_step(trainer, state.steps, num_items, state.microbatches, call)


def _prediction_step(trainer: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    return _on_parts(trainer, trainer._fixkit.eval_apart, "prediction_step", step, args, kwargs)()


def _on_parts(
    trainer: Any, apart: LoaderApart | None, name: str, step: Method, args: Any, kwargs: Any
) -> Callable[[], Any]:
    """Return a call of ``step(model, inputs, ...)``, which runs a split batch part by part."""
    if apart is None or len(args) < 2 or not isinstance(args[1], SplitBatch):
        return functools.partial(step, *args, **kwargs)
    model, batch, *rest = args

    def on_part(part: Any) -> Any:
        return step(model, part, *rest, **kwargs)

    return functools.partial(getattr(apart, name), trainer, on_part, model, batch)


def _get_batch_samples(trainer: Any, get: Method, /, *args: Any, **kwargs: Any) -> Any:
    apart = trainer._fixkit.train_apart
    if apart is None or len(args) < 2 or not private_api.counts_tokens():
        return get(*args, **kwargs)
    return apart.batch_samples(get, *args, **kwargs)


def _floating_point_ops(trainer: Any, count: Method, /, inputs: Any) -> Any:
    return sum(count(part) for part in parts_of(inputs))


def _call_model_init(trainer: Any, model_init: Method, /, *args: Any, **kwargs: Any) -> Any:
    model = model_init(*args, **kwargs)
    _prepare(trainer, trainer._fixkit, model, training=True)
    return model


def _create_optimizer(trainer: Any, create: Method, /, *args: Any, **kwargs: Any) -> Any:
    optimizer = create(*args, **kwargs)
    state: _State = trainer._fixkit
    if _builds_own_optimizer(trainer):
        reread = functools.partial(
            private_api.reload_checkpoint, trainer, state.checkpoint or False
        )
        with rereading_if_cast(trainer.model, reread if state.checkpoint else None):
            run = _describe(trainer, state, trainer.model, training=True)
            if state.prepared:
                state.session.fix(run, "precision")
            else:  # The script has called this itself, before train().
                earlier = ("init", "tokenizer")
                state.session.fix(postpone(run, *earlier), *earlier, "precision")
    return optimizer


def _get_eval_loader(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    get = private_api.keeping_columns(trainer, get_loader, trainer.eval_dataset, *args, **kwargs)
    loader, trainer._fixkit.eval_apart = _wrapped_loader(trainer, get, can_evaluate_apart)
    return loader


def _get_test_loader(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    get = private_api.keeping_columns(trainer, get_loader, None, *args, **kwargs)
    return _wrapped_loader(trainer, get, lambda *_: False)[0]


def _get_train_loader(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    if state.training:  # train() has just copied the tokenizer's ids into the config.
        state.session.fix(_describe(trainer, state, trainer.model, training=True), "tokenizer")
    get = private_api.keeping_columns(trainer, get_loader, trainer.train_dataset, *args, **kwargs)
    loader, state.train_apart = _wrapped_loader(trainer, get, can_train_apart, training=True)
    return loader


def _keep_columns(trainer: Any, get_loader: Method, /, *args: Any, **kwargs: Any) -> Any:
    get = functools.partial(get_loader, *args, **kwargs)
    return private_api.loader_with_columns(trainer, args[0] if args else kwargs.get("dataset"), get)


def _evaluate(trainer: Any, evaluate: Method, /, *args: Any, **kwargs: Any) -> Any:
    state: _State = trainer._fixkit
    if state.training:
        return evaluate(*args, **kwargs)
    try:
        _prepare(trainer, state, trainer.model, training=False)
        if getattr(evaluate, "__name__", "") == "evaluate":  # predict needs no labels.
            run = _describe(trainer, state, trainer.model, training=False)
            evaluation.check(trainer, run, args[0] if args else kwargs.get("eval_dataset"))
        return evaluate(*args, **kwargs)
    except Exception as error:
        _explain(trainer, error)
        raise
    finally:
        state.session.report.publish()


def _save_model(trainer: Any, save: Method, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return checkpoints.save_model(trainer, save, *args, **kwargs)
    except Exception as error:
        _explain(trainer, error)
        raise


def _explain(trainer: Any, error: Exception) -> None:
    state: _State = trainer._fixkit
    state.session.explain(
        error, lambda: _describe(trainer, state, trainer.model, training=state.training)
    )


class TrainerHooks(TransparentSubclass):
    """The mixin that ``attach`` gives to one trainer."""

    train = WrappedMethod(_train)
    training_step = WrappedMethod(_training_step)
    prediction_step = WrappedMethod(_prediction_step)
    get_batch_samples = WrappedMethod(_get_batch_samples)
    floating_point_ops = WrappedMethod(_floating_point_ops)
    call_model_init = WrappedMethod(_call_model_init)
    create_optimizer = WrappedMethod(_create_optimizer)
    create_optimizer_and_scheduler = WrappedMethod(_create_optimizer)
    get_train_dataloader = WrappedMethod(_get_train_loader)
    get_eval_dataloader = WrappedMethod(_get_eval_loader)
    get_test_dataloader = WrappedMethod(_get_test_loader)
    _get_dataloader = WrappedMethod(_keep_columns)
    evaluate = WrappedMethod(_evaluate)
    predict = WrappedMethod(_evaluate)
    save_model = WrappedMethod(_save_model)
    _save = WrappedMethod(checkpoints.write_files)
    _load_from_checkpoint = WrappedMethod(checkpoints.load_checkpoint)
    _load_best_model = WrappedMethod(checkpoints.load_best_model)


class StepCallback(TrainerCallback):
    """Reports the start of training and the end of each optimizer step."""

    def __init__(self, state: _State) -> None:
        self._state = state

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._state.stop_watching()  # The search for a batch size starts over within train().
        self._state.microbatches = 0

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._state.microbatches += 1

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._state.microbatches += 1
        report = self._state.session.report
        if self._state.steps is not None:
            self._state.steps.after_update()
            return
        if not self._state.training:
            seen = (
                "Training did not start at trainer.train(), so the model was not prepared for it."
            )
            report.add(Finding("precision", "warning", seen, "Call that method.", "precision"))
        report.publish()


def attach(trainer: Any, session: Session, *, fix_now: bool) -> None:
    """Install the event handlers, once. If ``fix_now`` fails, the trainer is unchanged."""
    attached = isinstance(trainer, TrainerHooks)
    state = trainer._fixkit if attached else _State(session)
    if fix_now:
        _prepare(trainer, state, trainer.model, training=trainer.train_dataset is not None)
    if not attached:
        session.report.add(*private_api.missing(trainer, session.config))
        trainer._fixkit = state
        TrainerHooks.put_on(trainer)
        trainer.add_callback(StepCallback(state))
        leave_to_trainer(trainer.accelerator)
        session.adopt(trainer)
        session.adopt(trainer.model)


def patch_class(trainer_class: Any) -> None:
    """Under ``fixkit run``, attach to every trainer as it is built."""
    wrapt.wrap_function_wrapper(trainer_class, "__init__", _construct_and_attach)
    private_api.before_moving_model(trainer_class, _load_if_meta)


def _construct_and_attach(construct: Method, trainer: Any, args: Any, kwargs: Any) -> None:
    construct(*args, **kwargs)
    attach(trainer, Session.of(trainer) or Session(), fix_now=False)


def _load_if_meta(trainer: Any, model: nn.Module) -> None:
    if on_meta(model):
        session = Session.of(model) or Session()
        known = describe.of_accelerator(trainer.accelerator, [])
        session.fix(session.describe(model, **known), "init")


def _prepare(trainer: Any, state: _State, model: nn.Module, *, training: bool) -> None:
    run = _describe(trainer, state, model, training=training)
    # Only the user's own optimizer can tell which parameters it leaves out.
    waits = training and not run.optimizers and _builds_own_optimizer(trainer)
    state.session.fix(postpone(run, "precision") if waits else run)
    state.prepared = True


def _wrapped_loader(
    trainer: Any, get_loader: Method, can_run_apart: Method, *, training: bool = False
) -> tuple[Any, LoaderApart | None]:
    state: _State = trainer._fixkit
    if not state.prepared:
        _prepare(trainer, state, trainer.model, training=False)
    run = _describe(trainer, state, trainer.model, training=state.training)
    loader = get_loader()
    inner: Any = private_api.inner_loader(loader)
    apart = isinstance(inner, DataLoader) and can_run_apart(trainer, run, loader)
    state.session.wrap_loader(run, inner, training=training, runs_apart=apart)
    # Without the guard no batch is split, and the trainer fetches its batches as it always does.
    apart = apart and without_guard(inner.collate_fn) is not inner.collate_fn
    return loader, LoaderApart(run.report, loader) if apart else None


def _describe(trainer: Any, state: _State, model: nn.Module, *, training: bool) -> Run:
    known = describe.of_trainer(trainer, model)
    resuming = bool(state.checkpoint)
    return state.session.describe(model, training=training, resuming=resuming, **known)


def _builds_own_optimizer(trainer: Any) -> bool:
    names = ("create_optimizer", "create_optimizer_and_scheduler")
    methods = (unpatched_method(trainer, name) for name in names if hasattr(trainer, name))
    modules = (getattr(method, "__module__", None) for method in methods)
    return any(module != "transformers.trainer" for module in modules)


# The names in a Trainer that fixkit 0.1 pickled.
_Timetable, _Events = TrainerHooks, StepCallback
