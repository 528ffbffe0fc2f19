"""Reports the backward passes and updates of a hand-written Accelerate loop to the fixes."""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fixkit import Run, Session, Steps
from fixkit.adapting import skips_sync, uses_join


class LoopSteps:
    """Event handlers for the steps. Only the optimizers keep the watchers, and the model, alive."""

    def __init__(self) -> None:
        self._steps: Callable[[], Steps | None] = lambda: None
        self._accelerator: Callable[[], Any] = lambda: None
        self._handles: list[Any] = []
        self._replicas: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_accumulate = False  # Inside accumulate(), and before its backward pass.
        self._is_accumulating = self._awaits_update = False

    def note_replicas(self, objects: Iterable[Any]) -> None:
        """Remember the DDP wrappers among ``objects``. They say what a backward pass will send."""
        self._replicas.update(one for one in objects if hasattr(one, "require_backward_grad_sync"))

    def start(self, session: Session, run: Run) -> None:
        """Watch this run."""
        # These go first, since another hook may give the step a closure.
        self._handles = [o.register_step_pre_hook(self._before_step) for o in run.optimizers]
        steps = session.watch_steps(run)
        self._steps = weakref.ref(steps)
        self._handles += [
            optimizer.register_step_post_hook(lambda *_: self._after_step(steps))
            for optimizer in run.optimizers
        ]
        atexit.register(self.stop)  # A loop does not say when it ends.

    @property
    def started(self) -> bool:
        """Whether a run is being watched."""
        return self._steps() is not None

    def stop(self) -> None:
        """Stop watching."""
        steps, self._steps = self._steps(), lambda: None
        self._is_accumulating = self._awaits_update = False
        for handle in self._handles:
            handle.remove()
        if steps is not None:
            steps.close()

    @contextlib.contextmanager
    def microbatch(self, *models: Any) -> Iterator[None]:
        """Enter this around ``accelerator.accumulate(*models)``, which knows where updates end."""
        self._note_a_skipped_step()
        self.note_replicas(models)
        # Inside a no_sync of the script's own, as in local SGD, each rank has its own update.
        is_apart = any(skips_sync(model) or uses_join(model) for model in self._replicas)
        outer, self._in_accumulate = self._in_accumulate, not is_apart
        try:
            yield
        except Exception as error:
            if (steps := self._steps()) is not None:
                steps.on_error(error)
            raise
        finally:
            self._in_accumulate = outer

    def backward(self, accelerator: Any, loss: Any, backward: Callable[[Any], None]) -> None:
        """Run ``backward`` on the loss that the fixes make of ``loss``."""
        if (steps := self._steps()) is None:
            return backward(loss)
        self._accelerator, last = weakref.ref(accelerator), accelerator.sync_gradients
        is_weighted, self._in_accumulate = self._in_accumulate, False
        self._is_accumulating, self._awaits_update = is_weighted and not last, is_weighted and last
        share = 1 / accelerator.gradient_accumulation_steps if is_weighted else None
        no_sync = bool(self._replicas) and all(map(skips_sync, self._replicas))
        backward(steps.before_backward(loss, share=share, last=last, no_sync=no_sync))
        steps.after_backward()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """End an accumulation whose last backward pass the script has left out."""
        steps, accelerator = self._steps(), self._accelerator()
        if not self._is_accumulating or any(map(callable, (*args[1:], *kwargs.values()))):
            return  # A closure may yet run it.
        if steps and accelerator and accelerator.sync_gradients:
            self._is_accumulating = False
            # Without that pass the ranks have not met, and one may not come to this step.
            is_alone = accelerator.num_processes == 1
            share = 1 / accelerator.gradient_accumulation_steps if is_alone else None
            steps.before_backward(None, share=share)
            steps.after_backward()

    def _after_step(self, steps: Steps) -> None:
        self._awaits_update = False
        steps.after_update()

    def _note_a_skipped_step(self) -> None:
        """A step that a scaler skips runs no hook."""
        steps, accelerator = self._steps(), self._accelerator()
        if steps and accelerator and self._awaits_update and accelerator.optimizer_step_was_skipped:
            self._after_step(steps)
