"""Tells ``fixkit.Steps`` about Composer's backward passes and optimizer steps.

These hooks wrap the engine's ``run_event`` and do not go through the algorithm: they need the loss
after every other algorithm and callback has changed it, and the gradients before any has read them.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from composer import Event, State
from composer.utils import dist

from fixkit import Steps
from fixkit.adapting import Method, SplitBatch, Wrapped
from fixkit_composer import private_api
from fixkit_composer.apart import ApartHooks


class StepHooks:
    """Wraps the training loop of one trainer. In each ``fit`` it is idle until ``start``."""

    def __init__(self, trainer: Any, apart: ApartHooks) -> None:
        self._apart = apart
        self._trainer: Any = weakref.proxy(trainer)
        self._steps: Steps | None = None
        self._tokens: int | None = None
        self._loss_scale, self._last = 1.0, True
        Wrapped(trainer, private_api.LOOP, self._train_loop)
        Wrapped(trainer, private_api.MICROBATCH, self._train_microbatch)
        Wrapped(trainer.engine, "run_event", self._run_event)

    def start(self, steps: Steps) -> None:
        """Send the calls to ``steps`` until this ``fit`` ends."""
        self._steps = steps

    def own_weighting(self) -> str:
        """Return the user's setting that decides how microbatches are weighted, if any."""
        on_tokens = self._trainer.accumulate_train_batch_on_tokens
        return "`accumulate_train_batch_on_tokens=True`" if on_tokens else ""

    def _train_loop(self, loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return loop(*args, **kwargs)
        except BaseException as error:
            if self._steps is not None:
                self._steps.on_error(error)
            raise
        finally:
            self._close()

    def _train_microbatch(
        self,
        run: Method,
        use_grad_scaling: bool,
        current_batch_size: float,
        is_final_microbatch: bool,
    ) -> Any:
        spec: Any = private_api.train_spec(self._trainer)
        batch = self._trainer.state.batch
        if self._trainer.accumulate_train_batch_on_tokens:
            size = spec.get_num_tokens_in_batch(batch, token_type="loss_generating")
        else:
            size = spec.get_num_samples_in_batch(batch)
        self._loss_scale, self._last = size / current_batch_size, is_final_microbatch
        arguments = use_grad_scaling, current_batch_size, is_final_microbatch
        if isinstance(batch, SplitBatch):
            return self._apart.train_microbatch(self._trainer, run, *arguments)
        return run(*arguments)

    def _run_event(self, run_event: Method, event: Event | str) -> Any:
        if (steps := self._steps) is None:
            return run_event(event)
        event, state = Event(event), self._trainer.state
        if event is Event.AFTER_BACKWARD:
            if self._apart.is_deferred:
                return {}
            steps.after_backward()
        elif event is Event.BATCH_END:
            steps.after_update()
        elif event is Event.FIT_END:
            self._close()
        traces = run_event(event)
        if event is Event.BATCH_START:
            self._tokens = self._mean_batch_size(state) if state.auto_microbatching else None
        elif event is Event.BEFORE_TRAIN_BATCH:  # It fires again after running out of memory.
            steps.begin_window(self._tokens)
        elif event is Event.BEFORE_BACKWARD:
            state.loss = self._apart.before_backward(state.loss)
            if not self._apart.is_deferred:
                state.loss = self._before_backward(steps, state.loss)
        return traces

    def _mean_batch_size(self, state: State) -> int:
        """Average the batch's size over the ranks now: later, one may retry the batch alone."""
        spec: Any = private_api.train_spec(self._trainer)
        size = spec.get_num_tokens_in_batch(state.batch) or spec.get_num_samples_in_batch(
            state.batch
        )
        if dist.get_world_size() > 1:
            total = state.device.tensor_to_device(torch.tensor(int(size)))
            dist.all_reduce(total)
            size = total.item() // dist.get_world_size()
        return max(1, int(size))

    def _before_backward(self, steps: Steps, loss: Any) -> Any:
        """Composer trains on a dict's ``total``, or else on the sum of the members."""
        if isinstance(loss, dict) and ("total" in loss or len(loss) == 1):
            key = "total" if "total" in loss else next(iter(loss))
            return {**loss, key: self._before_backward(steps, loss[key])}
        if type(loss) in (tuple, list) and len(loss) == 1:
            return type(loss)([self._before_backward(steps, loss[0])])
        return steps.before_backward(loss, share=self._loss_scale, last=self._last)

    def _close(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()
