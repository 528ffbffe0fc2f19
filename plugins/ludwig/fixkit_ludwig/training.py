"""Tells the fixes about the steps of a Ludwig trainer. Those that tune the batch size are not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from ludwig.callbacks import Callback

from fixkit import Finding, Steps
from fixkit.adapting import Method, Wrapped
from fixkit_ludwig import seams
from fixkit_ludwig.llm import FixedLLM
from fixkit_ludwig.state import State

_SHARDING = {"FSDPStrategy": "fsdp", "DeepSpeedStrategy": "deepspeed"}
_SHORT_WINDOW = Finding(
    "loss",
    "fixed",
    "Ludwig drops the gradients of a window that the end of an epoch cuts short.",
    "They make an update.",
    "loss.weigh_by_tokens",
)
_CLOSURE = "LBFGS runs its own backward passes, which fixkit does not follow."


@dataclass
class Step:
    """One call of the trainer's ``train_step``.

    Attributes:
        measures: Whether Ludwig will update its training metrics from this batch.
        loss: The loss as Ludwig computed it, once it has.
    """

    steps: Steps
    share: float
    last: bool
    measures: bool
    loss: torch.Tensor | None = None

    def before_backward(self, loss: torch.Tensor) -> Any:
        """Return the loss to go on with."""
        self.loss = loss.detach()
        return self.steps.before_backward(loss, share=self.share, last=self.last)


class Follower(Callback):  # type: ignore[misc]
    """Follows the trainer that calls it back, here or on a worker of Ray."""

    def __init__(self) -> None:
        self._stack: contextlib.ExitStack | None = None

    def on_trainer_train_setup(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(following(trainer))

    def on_trainer_train_teardown(self, *args: Any, **kwargs: Any) -> None:
        self.close()

    def close(self) -> None:
        """Leave the trainer as it was."""
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()


@contextlib.contextmanager
def following(trainer: Any) -> Iterator[None]:
    """Follow the steps that ``trainer`` takes while the block lasts."""
    llm = trainer.model
    if not isinstance(llm, FixedLLM) or not hasattr(trainer, "train_step"):
        yield
        return
    state = llm._fixkit
    state.rehearsing = False
    if isinstance(trainer.optimizer, torch.optim.LBFGS):
        state.say(Finding("health", "warning", _CLOSURE, "The steps are not checked.", "health"))
        yield
        return
    timetable = _Timetable(trainer, state)
    with Wrapped(trainer, seams.EPOCH, timetable.epoch), Wrapped(trainer, "train_step", timetable):
        try:
            yield
        finally:
            timetable.close()


class _Timetable:
    def __init__(self, trainer: Any, state: State) -> None:
        self._trainer = trainer
        self._state = state
        self._steps: Steps | None = None
        self._ends_epoch: Callable[[], bool] = lambda: False

    def epoch(self, run: Method, batcher: Any, progress: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._ends_epoch = lambda: batcher.last_batch() or progress.steps + 1 >= trainer.total_steps
        self._started().begin_window()  # Ludwig is about to clear the gradients.
        return run(batcher, progress, *args, **kwargs)

    def __call__(
        self,
        train_step: Method,
        inputs: Any,
        targets: Any,
        should_step: bool = True,
        **options: Any,
    ) -> Any:
        trainer, state, steps = self._trainer, self._state, self._started()
        settings = state.session.config.loss
        if not should_step and settings.enabled and settings.weigh_by_tokens and self._ends_epoch():
            should_step = True
            state.say(_SHORT_WINDOW)
        measures = should_step and not trainer.evaluate_training_set
        step = Step(steps, 1 / trainer.gradient_accumulation_steps, should_step, measures)

        def before_unscaling(wait: Method, *args: Any) -> None:
            wait(*args)
            if step.loss is None:
                steps.before_backward(None, share=step.share)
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
        return loss if step.loss is None else step.loss * step.share, *rest

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()

    def _started(self) -> Steps:
        """Ludwig reads a checkpoint after its last callback before the first epoch."""
        if self._steps is None:
            trainer, state = self._trainer, self._state
            strategy = trainer.distributed
            spread = "ddp" if strategy.size() > 1 else "none"
            sharding = _SHARDING.get(type(strategy).__name__, spread)
            state.fix_all(trainer.model, collates=True)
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
