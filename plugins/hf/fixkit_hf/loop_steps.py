"""Shows the fixes the backward passes and updates of a hand-written Accelerate loop."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from fixkit import Run, Session, Steps


class LoopSteps:
    """Only the optimizers keep the steps, and so the model, alive."""

    def __init__(self) -> None:
        self._steps: Callable[[], Steps | None] = lambda: None
        self._handles: list[Any] = []
        self._passes: int | None = None

    def start(self, session: Session, run: Run) -> None:
        """Watch this run."""
        steps = session.watch_steps(run)
        self._steps = weakref.ref(steps)
        self._handles = [
            optimizer.register_step_post_hook(lambda *_: steps.after_update())
            for optimizer in run.optimizers
        ]

    @property
    def started(self) -> bool:
        """Whether a run is being watched."""
        return self._steps() is not None

    def stop(self) -> None:
        """Stop watching."""
        steps, self._steps = self._steps(), lambda: None
        for handle in self._handles:
            handle.remove()
        if steps is not None:
            steps.close()

    @contextlib.contextmanager
    def microbatch(self) -> Iterator[None]:
        """Within ``accelerator.accumulate``, Accelerate knows where an update ends."""
        outer, self._passes = self._passes, 0
        try:
            yield
        except Exception as error:
            if (steps := self._steps()) is not None:
                steps.on_error(error)
            raise
        finally:
            self._passes = outer

    def backward(self, accelerator: Any, loss: Any, backward: Callable[[Any], None]) -> None:
        """Run ``backward`` on the loss that the fixes make of ``loss``."""
        if (steps := self._steps()) is None:
            return backward(loss)
        share = 1 / accelerator.gradient_accumulation_steps if self._passes == 0 else None
        self._passes = None
        backward(steps.before_backward(loss, share=share, last=accelerator.sync_gradients))
        steps.after_backward()
