"""Event handlers that report a ``Trainer``'s backward passes and updates to the fixes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fixkit import Session, Steps
from fixkit.adapting import (
    Method,
    Wrapped,
    optimizer_params,
    skips_sync,
    uses_join,
    without_loss_scale,
)
from fixkit_lightning import describe, private_api


class StepHooks:
    """Follows the steps until it is closed.

    ``on_unfreeze`` is called when an optimizer grows. ``run_step(step, ...)`` calls the strategy's
    ``training_step``.
    """

    def __init__(
        self,
        trainer: Any,
        steps: Steps,
        session: Session,
        on_unfreeze: Callable[[], None],
        run_step: Method,
    ) -> None:
        self._run_step = run_step
        self.steps = steps
        self._trainer, self._on_unfreeze = trainer, on_unfreeze
        self._automatic = trainer.lightning_module.automatic_optimization
        self._groups = self._count_groups()
        self._loss: Any = None
        self._weighted = self._automatic and not trainer.strategy.handles_gradient_accumulation
        self._clears_itself = describe.overrides(trainer.lightning_module, "optimizer_zero_grad")
        self._is_first = self._has_run = self._is_stepping = False
        if self._automatic and private_api.is_last_microbatch(trainer) is None:
            seen = "It is not known which microbatch is the last of an update."
            done = "Microbatches are not token-weighted."
            session.report.add(private_api.warning("loss", "last microbatch", seen, done))
        self._wrapped = [
            Wrapped(trainer.strategy, "on_train_batch_start", self._on_train_batch_start),
            Wrapped(trainer.strategy, "training_step", self._training_step),
            Wrapped(trainer.strategy, "backward", self._backward),
            Wrapped(trainer.precision_plugin, "backward", self._scaled_backward),
            Wrapped(trainer.strategy, "optimizer_step", self._optimizer_step),
        ]
        self._handles = [
            optimizer.register_step_post_hook(self._after_bare_step)
            for optimizer in trainer.optimizers
            if not self._automatic and "_optimizer_step_post_hooks" in vars(optimizer)
        ]

    def close(self) -> None:
        """Stop following."""
        for wrapped in self._wrapped:
            wrapped.remove()
        for handle in self._handles:
            handle.remove()
        self.steps.close()

    def _on_train_batch_start(self, start: Method, /, batch: Any, index: int) -> None:
        start(batch, index)
        self._has_run = False
        if self._groups != (groups := self._count_groups()):
            self._groups = groups
            self._on_unfreeze()
        # Lightning clears the gradients on this batch, even if the last accumulation had no update.
        self._is_first = index % self._trainer.accumulate_grad_batches == 0
        if self._is_first and self._loss_scale() is not None:
            self.steps.begin_window()

    def _training_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        output = self._run_step(step, *args, **kwargs)
        if self._automatic:
            self._loss = output.get("loss") if isinstance(output, Mapping) else output
            if output is None and self._is_last():
                self.steps.before_backward(self._loss, share=self._loss_scale(), last=True)
                self.steps.after_backward()
        return output

    def _backward(self, backward: Method, /, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The loss is replaced here, so that callbacks and logs see the step's own.
        own, self._loss = self._loss, None
        if self._weighted and self._is_first and self._clears_itself and self._has_gradients():
            self._weighted = False  # Its optimizer_zero_grad keeps gradients for the next update.
        if self._weighted and self._has_run and not self._is_first:
            self._weighted = False  # The optimizer's closure runs the last microbatch again, alone.
        self._has_run = True
        if own is None:
            self.steps.before_backward(loss, share=None, last=True)
        else:
            own = _before_division(loss, own, self._trainer.accumulate_grad_batches)
            new = self.steps.before_backward(
                own,
                share=self._loss_scale(),
                last=self._is_last(),
                no_sync=skips_sync(self._trainer.strategy.model),
            )
            loss = loss if new is own else new / self._trainer.accumulate_grad_batches
        return backward(loss, *args, **kwargs)

    def _scaled_backward(self, backward: Method, /, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        self.steps.after_backward()  # Before any on_after_backward reads the gradients.

    def _optimizer_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._is_stepping = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._is_stepping = False
        if not self._automatic or self._is_last():  # DeepSpeed is asked after every microbatch.
            self.steps.after_update()
        return result

    def _after_bare_step(self, *_: Any) -> None:
        """A module can step an optimizer that is not in Lightning's wrapper."""
        if not self._is_stepping:
            self.steps.after_update()

    def _loss_scale(self) -> float | None:
        """Return Lightning's factor on a loss, or None if the accumulation is not its own."""
        trainer = self._trainer
        known = self._weighted and private_api.is_last_microbatch(trainer) is not None
        known = known and not uses_join(trainer.strategy.model)
        return 1 / trainer.accumulate_grad_batches if known else None

    def _is_last(self) -> bool:
        return private_api.is_last_microbatch(self._trainer) is not False

    def _has_gradients(self) -> bool:
        parameters = optimizer_params(self._trainer.optimizers[:1])
        return any(p.grad is not None and p.grad.any() for p in parameters)

    def _count_groups(self) -> int:
        return sum(len(optimizer.param_groups) for optimizer in self._trainer.optimizers)


def _before_division(loss: Tensor, own: Tensor, steps: int) -> Tensor:
    """Return the step's ``own`` loss, with any weight that the loop gave it besides 1 / steps."""
    if loss.grad_fn is None or own.grad_fn is None or loss is own:
        return own
    is_divided = steps == 1 or without_loss_scale(loss, [steps])[1] != 1
    return own if is_divided and loss.grad_fn.next_functions[0][0] is own.grad_fn else loss * steps
