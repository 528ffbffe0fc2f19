"""How an adapter tells the fixes about each backward pass and each optimizer step.

The microbatches whose gradients are accumulated for one optimizer step make one update.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fixkit.errors import FixkitError
from fixkit.faults import safety_net
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from torch import Tensor

    from fixkit.common.loss_graph import CrossEntropyInfo
    from fixkit.report.report import Report

_SKIPPED_IN_A_GRAPH = {
    "loss": "microbatches and ranks are not weighted by their label tokens",
    "precision": "overflows and lost updates are not looked for",
    "health": "the losses and gradients are not checked",
}


@dataclass(kw_only=True)
class Microbatch:
    """One forward pass, whose backward pass comes next.

    Attributes:
        loss: What the user's step returned, before the trainer divides or scales it. None if
            there will be no backward pass.
        share: The trainer's loss scale, such as 1 / accumulation steps, without a gradient
            scaler's factor. None, on every rank, where the script runs its backward passes in ways
            that the adapter cannot follow.
        last: Whether the optimizer step follows this backward pass.
        divisor: The trainer's count of the update's label tokens (``num_items_in_batch``), if a
            model that is given it returns its summed loss divided by it.
        no_sync: Whether DDP leaves this backward pass's gradients on this rank. The other ranks
            then need not make the pass, and may have more or fewer such microbatches.
    """

    loss: Any
    share: float | None = 1.0
    last: bool = True
    divisor: Tensor | float | None = None
    no_sync: bool = False

    @functools.cached_property
    def origin(self) -> CrossEntropyInfo | None:
        """The cross-entropy that the loss is a multiple of, if any. Read it before backward."""
        from fixkit.common.loss_graph import cross_entropy_info

        return cross_entropy_info(self.loss)


class StepWatcher:
    """Base of what a fix returns to follow the training steps. Every rank gets the same calls.

    Attributes:
        fix: The name under which the report shows a ``FixkitError`` that it raises.
        checks: If the watcher only looks, and no other rank waits for it, what it checks, as in
            "the overflow check". An unexpected error in it is then a warning, and ends only it.
    """

    fix = ""
    checks = ""

    def begin_window(self, tokens: int | None) -> None:
        """Gradient accumulation starts, or restarts with cleared gradients. See ``Steps``."""

    def before_backward(self, microbatch: Microbatch) -> None:
        """The loss exists. A watcher may replace ``microbatch.loss``."""

    def after_backward(self, microbatch: Microbatch) -> None:
        """The gradients exist. They are not yet unscaled or clipped."""

    def after_update(self) -> None:
        """The optimizer has stepped, unless a scaler skipped it. Gradients may be cleared."""

    def on_error(self, error: BaseException) -> None:
        """Training ends with ``error``, on this rank at least. It must not raise."""

    def close(self) -> None:
        """Training has ended, or another watcher takes over. It may be called twice."""


class Steps:
    """What ``Session.watch_steps`` returns. An adapter calls its methods in the order given."""

    def __init__(
        self,
        watchers: Sequence[StepWatcher],
        report: Report,
        explain: Callable[[BaseException], None] | None = None,
    ) -> None:
        from fixkit.common.host_sync import is_capturing

        self._is_capturing = is_capturing
        self._watchers = list(watchers)
        self._report = report
        self._explain = explain
        report.has_steps = True
        self._microbatch: Microbatch | None = None
        self._was_captured = False

    def begin_window(self, tokens: int | None = None) -> None:
        """Start accumulating gradients. Needed only where an update can be abandoned and retried.

        Args:
            tokens: Roughly how many tokens one rank has in this update, the same number on every
                rank. With it, no collective is needed until the last backward pass is over.
        """
        self._microbatch = None
        self._for_each_watcher("begin_window", tokens)

    def before_backward(
        self,
        loss: Any,
        *,
        share: float | None = 1.0,
        last: bool = True,
        divisor: Tensor | float | None = None,
        no_sync: bool = False,
    ) -> Any:
        """Return the loss to go on with. The arguments are the fields of a ``Microbatch``."""
        microbatch = Microbatch(loss=loss, share=share, last=last, divisor=divisor, no_sync=no_sync)
        self._microbatch = microbatch
        self._for_each_watcher("before_backward", microbatch)
        return microbatch.loss

    def after_backward(self) -> None:
        """Call after each backward pass, before the gradients are unscaled or clipped."""
        microbatch, self._microbatch = self._microbatch, None
        if microbatch is not None:
            self._for_each_watcher("after_backward", microbatch)

    def after_update(self) -> None:
        """Call after each optimizer step, skipped or not. The first one prints the report."""
        self._for_each_watcher("after_update")
        self._report.publish()

    def on_error(self, error: BaseException) -> None:
        """Call when training fails, and then let the error go on. A known one gains its cause."""
        self._finish("on_error", error)
        if self._explain is not None:
            self._explain(error)

    def stop(self) -> None:
        """End the watchers of a run that goes on with others. It prints no summary."""
        self._finish("close")

    def close(self) -> None:
        """Call when training ends, in whatever way. It prints the summary."""
        self.stop()
        self._report.close()

    def _for_each_watcher(self, event: str, *args: Any) -> None:
        # This runs several times a step, so the context managers are entered only after an error.
        for watcher in () if self._is_in_a_graph() else self._watchers:
            try:
                getattr(watcher, event)(*args)
            except Exception:
                with stopping(self._report, watcher.fix), self._net(watcher):
                    raise
        self._report.enforce()

    def _is_in_a_graph(self) -> bool:
        """A graph's replays run no Python, so from its capture on the watchers would miss steps."""
        if not self._was_captured and self._is_capturing():
            self._was_captured = True
            seen = "The training step is captured in a CUDA graph, where no value can be read."
            for fix, skipped in _SKIPPED_IN_A_GRAPH.items():
                if any(watcher.fix == fix for watcher in self._watchers):
                    done = f"From here on, {skipped}."
                    self._report.add(Finding(fix, "warning", seen, done, fix, "CUDA graph"))
        return self._was_captured

    def _finish(self, event: str, *args: Any) -> None:
        for watcher in self._watchers:
            with self._net(watcher):
                getattr(watcher, event)(*args)

    @contextlib.contextmanager
    def _net(self, watcher: StepWatcher) -> Iterator[None]:
        """Drop a watcher that only checks, if it has a fault."""
        if not (checks := getattr(watcher, "checks", "")):
            yield
            return
        with safety_net(self._report.add, watcher.fix, checks) as attempt:
            yield
        if attempt.failed:
            self._watchers = [other for other in self._watchers if other is not watcher]
            with contextlib.suppress(Exception):  # Its first fault is the one to report.
                watcher.close()


@contextlib.contextmanager
def stopping(report: Report, fix: str) -> Iterator[None]:
    """Record a ``FixkitError`` as the outcome of ``fix``, and print the report.

    Under ``mode: observe`` the error becomes a warning, and the run goes on after the block.
    """
    try:
        yield
    except FixkitError as error:
        if report.policy.observes:
            done = "`mode: observe` stops nothing. `mode: fix` would stop the run here."
            report.add(Finding(fix, "warning", str(error), done, fix, error.topic or "would stop"))
            return
        # A fix may have recorded it already, under its own name.
        if not any((f.status, f.seen) == ("stopped", str(error)) for f in report.findings):
            report.add(Finding(fix, "stopped", str(error), setting=fix, topic=error.topic))
        report.publish()
        raise
