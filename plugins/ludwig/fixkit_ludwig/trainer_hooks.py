"""The event handlers for a Ludwig ``Trainer``: they tell ``fixkit.Steps`` about each step.

They are installed after Ludwig has tuned the batch size, so the steps of that search are left out.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from ludwig.callbacks import Callback

from fixkit import Steps
from fixkit.adapting import Method, Wrapped
from fixkit_ludwig import findings, modes, private_api
from fixkit_ludwig.llm_hooks import LLMHooks
from fixkit_ludwig.state import LLMState, TrainStep

_SHARDING = {"FSDPStrategy": "fsdp", "DeepSpeedStrategy": "deepspeed"}


class StepCallback(Callback):  # type: ignore[misc]
    """Puts ``TrainerHooks`` on the trainer that calls it, here or on a Ray worker."""

    def __init__(self) -> None:
        self._stack: contextlib.ExitStack | None = None

    def on_trainer_train_setup(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(hooked(trainer))

    def on_trainer_train_teardown(self, *args: Any, **kwargs: Any) -> None:
        self.close()

    def close(self) -> None:
        """Leave the trainer as it was."""
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()


@contextlib.contextmanager
def hooked(trainer: Any) -> Iterator[None]:
    """Keep ``TrainerHooks`` on ``trainer`` inside the block."""
    llm = trainer.model
    if not isinstance(llm, LLMHooks) or not hasattr(trainer, "train_step"):
        yield
        return
    state = llm._fixkit
    state.tuning_batch_size = False
    if isinstance(trainer.optimizer, torch.optim.LBFGS):
        state.notify(findings.LBFGS_UNCHECKED)
        yield
        return
    hooks = TrainerHooks(trainer, state)
    with (
        Wrapped(trainer, private_api.TRAIN_EPOCH, hooks.train_epoch),
        Wrapped(trainer, "train_step", hooks.train_step),
        contextlib.closing(hooks),
    ):
        yield


class TrainerHooks:
    """Wrappers for two methods of one trainer."""

    def __init__(self, trainer: Any, state: LLMState) -> None:
        self._trainer = trainer
        self._state = state
        self._steps: Steps | None = None
        self._is_last_batch: Callable[[], bool] = lambda: False

    def train_epoch(
        self, train_epoch: Method, batcher: Any, progress: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Restart gradient accumulation, since Ludwig is about to clear the gradients."""
        trainer = self._trainer
        self._is_last_batch = lambda: (
            batcher.last_batch() or progress.steps + 1 >= trainer.total_steps
        )
        self._watch_steps().begin_window()
        return train_epoch(batcher, progress, *args, **kwargs)

    def train_step(
        self,
        train_step: Method,
        inputs: Any,
        targets: Any,
        should_step: bool = True,
        **options: Any,
    ) -> Any:
        """Run one microbatch. ``LLMHooks.train_loss`` passes its loss to the fixes."""
        trainer, state, steps = self._trainer, self._state, self._watch_steps()
        settings = state.session.config.loss
        is_token_weighted = settings.enabled and settings.weigh_by_tokens
        if not should_step and is_token_weighted and self._is_last_batch():
            should_step = modes.may(state.session, findings.DROPPED_GRADIENTS)
        step = TrainStep(
            steps,
            loss_scale=1 / trainer.gradient_accumulation_steps,
            last=should_step,
            updates_metrics=should_step and not trainer.evaluate_training_set,
        )

        def before_unscaling(wait_optimizer_synced: Method, *args: Any) -> None:
            wait_optimizer_synced(*args)
            if step.loss is None:
                steps.before_backward(None, share=step.loss_scale)
            steps.after_backward()

        state.step = step
        try:
            with Wrapped(trainer.distributed, "wait_optimizer_synced", before_unscaling):
                loss, *rest = train_step(inputs, targets, should_step=should_step, **options)
            if should_step:
                steps.after_update()
            else:
                steps.after_backward()
        except BaseException as error:
            steps.on_error(error)
            raise
        finally:
            state.step = None
        if step.loss is not None and not state.observes:  # Ludwig logs it without our weights.
            loss = step.loss * step.loss_scale
        return loss, *rest

    def close(self) -> None:
        """Tell the fixes that training has ended."""
        if self._steps is not None:
            self._steps.close()

    def _watch_steps(self) -> Steps:
        """Call the hooks on first use: Ludwig reads a checkpoint after its setup callback."""
        if self._steps is None:
            trainer, state = self._trainer, self._state
            strategy = trainer.distributed
            unsharded = "ddp" if strategy.size() > 1 else "none"
            sharding = _SHARDING.get(type(strategy).__name__, unsharded)
            state.collation(trainer.model)  # The hooks that come before watch_steps.
            run = state.describe(
                trainer.model,
                training=True,
                optimizers=[trainer.optimizer],
                scaler=trainer.scaler is not None,
                sharding=sharding,
                wrapped=sharding != "none",
                rank=strategy.rank(),
                resuming=bool(trainer.resume),
            )
            self._steps = state.session.watch_steps(run)
        return self._steps
