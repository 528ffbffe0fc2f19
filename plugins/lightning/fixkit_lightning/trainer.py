"""Event handlers for a Lightning ``Trainer``. Those of the training steps are in ``steps``.

No callback fires between ``configure_model`` and the loading of a checkpoint, or between the cast
to ``16-true`` and DDP, or for a data loader. So the events are public methods of the strategy and
its precision plugin, wrapped from a callback's ``setup`` until the strategy's ``teardown``.

A module whose ``setup`` reads ``trainer.estimated_stepping_batches`` has Lightning make its loader
before the model is complete. The collator is then wrapped before the model's fixes run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fixkit import Run, Session
from fixkit.adapting import Method, Wrapped, postpone, rereading_if_cast, tokenizer_of
from fixkit_lightning import describe, private_api, saved_weights
from fixkit_lightning.apart import ApartHooks
from fixkit_lightning.choice import Request, share_findings
from fixkit_lightning.spawn import SyncParentModel
from fixkit_lightning.steps import StepHooks


class TrainerHooks:
    """Follows one call of ``fit``, ``validate``, ``test`` or ``predict``.

    With ``keeps_weights``, the parent process has loaded ``init.weights``, and the model may have
    been trained since.
    """

    def __init__(
        self, trainer: Any, session: Session, requests: Sequence[Request], *, keeps_weights: bool
    ) -> None:
        self._trainer, self._session, self._requests = trainer, session, requests
        self._keeps_weights = keeps_weights
        self._fitting = trainer.state.fn == "fit"
        self._sharding = describe.sharding_of(strategy := trainer.strategy)
        self._tokenizer: Any = None
        self._resuming = self._prepared = self._distributed = self._set_up = False
        self._reload: Callable[[], object] | None = None
        self._step_hooks: StepHooks | None = None
        self._apart = ApartHooks(trainer, session.report)
        self._wrapped = [
            *self._apart.wrapped,
            Wrapped(strategy, "tensor_init_context", self._before_configure_model),
            Wrapped(strategy, "load_checkpoint", self._load_checkpoint),
            Wrapped(strategy, "load_model_state_dict", self._load_model_state_dict),
            Wrapped(strategy, "setup", self._setup),
            Wrapped(trainer.precision_plugin, "convert_module", self._convert_module),
            Wrapped(strategy, "process_dataloader", self._process_dataloader),
            Wrapped(strategy, "on_train_start", self._on_train_start),
            Wrapped(strategy, "on_exception", self._on_exception),
            Wrapped(strategy, "teardown", self._teardown),
        ]
        self._callbacks = list(trainer.callbacks)
        session.adopt(trainer)
        lost = private_api.missing(trainer, self._sharding)
        session.report.add(*(each for each in lost if getattr(session.config, each.fix).enabled))
        if self._fitting and hasattr(strategy.launcher, "get_extra_results"):
            wrapper = functools.partial(_with_extra, SyncParentModel(trainer.lightning_module))
            Wrapped(strategy.launcher, "get_extra_results", wrapper)

    def _before_configure_model(self, context: Method, /, *args: Any, **kwargs: Any) -> Any:
        # The user's configure_model may shard a model that exists, and then its shapes are final.
        module = self._trainer.lightning_module
        if self._sharding == "fsdp" and not self._prepared and describe.has_language_model(module):
            self._fix("init", "tokenizer", "precision")
        return context(*args, **kwargs)

    def _load_checkpoint(self, load: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._resuming = True
        self._prepare()
        return load(*args, **kwargs)

    def _load_model_state_dict(self, load: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self._set_up:
            self._reload = functools.partial(load, *args, **kwargs)
        result = load(*args, **kwargs)
        if self._fitting:
            checkpoint = args[0] if args else kwargs["checkpoint"]
            saved_weights.restored(self._session, self._trainer.strategy, checkpoint)
        return result

    def _setup(self, setup: Method, /, *args: Any, **kwargs: Any) -> None:
        self._prepare()
        setup(*args, **kwargs)
        self._distributed = self._set_up = True
        self._fix("init")
        # On one device precision waits until now, since only the optimizers tell what is trained.
        self._set_precision()
        self._reload = None

    def _convert_module(self, convert: Method, /, *args: Any, **kwargs: Any) -> Any:
        module = convert(*args, **kwargs)
        if describe.materializes_before_cast(self._trainer.strategy):
            self._distributed = True
            self._fix("init")  # Before the optimizers are built, which may copy the weights.
        if self._sharding != "none":
            self._set_precision()
        return module

    def _process_dataloader(self, process: Method, /, loader: Any) -> Any:
        loader = process(loader)
        if self._tokenizer is None and (found := tokenizer_of(loader)) is not None:
            self._tokenizer = found
            enabled = self._session.config.tokenizer.enabled
            if enabled and not private_api.can_read_given_loaders(self._trainer):
                seen = "The loaders could not be read before the model was set up."
                done = "Their tokenizer is checked late. Keep it as the module's tokenizer."
                self._session.report.add(
                    private_api.warning("tokenizer", "late tokenizer", seen, done)
                )
            self._fix("tokenizer")
        run, training = self._describe(), self._trainer.training
        apart = self._apart.can_run(run)
        self._session.wrap_loader(run, loader, training=training, runs_apart=apart)
        return loader

    def _on_train_start(self, start: Method, /) -> None:
        start()
        self._stop_training()
        # The Tuner's trials, which set the callbacks aside, diverge or overflow on purpose.
        if any(mine is theirs for mine in self._callbacks for theirs in self._trainer.callbacks):
            steps = self._session.watch_steps(self._describe())
            saved_weights.plan(self._session, self._trainer)
            self._step_hooks = StepHooks(
                self._trainer, steps, self._session, self._set_precision, self._apart.training_step
            )
        else:
            strategy = self._trainer.strategy
            self._wrapped.append(Wrapped(strategy, "training_step", self._apart.training_step))

    def _on_exception(self, handle: Method, /, error: BaseException) -> None:
        handle(error)
        if self._step_hooks is not None:
            self._step_hooks.steps.on_error(error)
        self._session.explain(error, self._describe)

    def _teardown(self, teardown: Method, /) -> None:
        try:
            self._stop_training()
            self._session.report.publish()
            if self._trainer.local_rank == 0:
                share_findings(self._session, self._requests)
        finally:
            for wrapped in self._wrapped:
                wrapped.remove()
            teardown()

    def _prepare(self) -> None:
        """Runs once the model is built, before it is resumed, moved or wrapped."""
        if self._prepared:
            return
        self._prepared = True
        # Precision must wait for Lightning's own cast, and on one device for the optimizers.
        self._fix("init", "tokenizer", "precision", "loss", waiting=["precision"])

    def _set_precision(self) -> None:
        with rereading_if_cast(self._trainer.lightning_module, self._reload):
            self._fix("precision")

    def _stop_training(self) -> None:
        step_hooks, self._step_hooks = self._step_hooks, None
        if step_hooks is not None:
            step_hooks.close()

    def _fix(self, *stages: str, waiting: Sequence[str] = ()) -> None:
        if self._tokenizer is None:
            self._tokenizer = describe.find_tokenizer(self._trainer)
        run = postpone(self._describe(), *waiting, *["init"] if self._keeps_weights else [])
        with torch.inference_mode(False):  # Evaluation makes its loaders in that mode.
            self._session.fix(run, *stages)

    def _describe(self) -> Run:
        trainer, module = self._trainer, self._trainer.lightning_module
        known = {
            **describe.of_strategy(trainer.strategy, trainer.precision_plugin),
            "training": self._fitting,
            "resuming": self._resuming,
            "tokenizer": self._tokenizer,
            "datasets": describe.find_loaders(trainer),
            "optimizers": trainer.optimizers if self._set_up and self._fitting else (),
            "wrapped": self._distributed and self._sharding != "none",
            "materializes": self._sharding == "fsdp" and not self._distributed,
        }
        return self._session.describe(trainer.strategy.model if self._set_up else module, **known)


def is_too_late(trainer: Any) -> bool:
    """Whether the trainer is in the middle of a run that fixkit does not follow."""
    followed = isinstance(vars(trainer.strategy).get("teardown"), Wrapped)
    return trainer.state.status == "running" and not followed


def _with_extra(extra: SyncParentModel, get_results: Method, /, trainer: Any) -> dict[str, Any]:
    return {**get_results(trainer), "fixkit": extra}
