"""One row of the report for each head, which says what became of its logits in training.

The row is ``fixed`` once a backward pass has gone through logits that were not stored. Until
then it says why not: as a ``warning`` if large logits are computed in full, else as ``not_needed``.
"""

from __future__ import annotations

import enum
import os
import sys
import threading
from dataclasses import dataclass, field
from types import FrameType

from fixkit.common.text import format_bytes
from fixkit.faults import safety_net
from fixkit.report.finding import Finding, Notify
from fixkit.report.policy import Policy

_CHUNKED_KEY = "loss.chunk_tokens"
# A ``not_needed`` row yields to others on its key, so one head's success must not share that key.
_NOT_CHUNKED_KEY = "loss.head"
_LAYERS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "einsum"}


class _CurrentCall(threading.local):
    name: str | None = None
    """The torch function that the user's code is calling on deferred logits, if any."""


current_call = _CurrentCall()


class Stage(enum.IntEnum):
    """How far a call of the head got. The row gives the first reason at the highest stage."""

    TOO_SMALL = enum.auto()
    MARKED = enum.auto()
    NO_GAIN = enum.auto()
    DEFERRED = enum.auto()
    CHUNKED = enum.auto()
    FULL = enum.auto()


class Evidence(enum.Enum):
    """Why a layer is taken for a head, before anything is known of where its output goes."""

    NAMED = enum.auto()
    VOCABULARY = enum.auto()
    WIDTH = enum.auto()
    WEIGHT = enum.auto()  # Something is multiplied with it, as with a codebook or a table of items.


@dataclass(eq=False)
class LogitsUse:
    """What has been done with the logits of one call of a head.

    Attributes:
        takes_grad: Whether the logits require a gradient.
        step_tokens: The tokens of all calls, if the head is called on slices.
        chunked_by: The first operation that ran on them in chunks.
        is_full: Whether they, or their gradient, had to be computed in full.
        is_backpropagated: Whether a backward pass has reached the head.
        teachers: Logits that take no gradient and were in a chunked loss with these.
    """

    reporter: HeadReporter
    tokens: int
    width: int
    itemsize: int
    chunk_size: int
    takes_grad: bool
    step_tokens: int = 0
    chunked_by: str | None = None
    is_full: bool = False
    is_backpropagated: bool = False
    teachers: list[LogitsUse] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """The size of the full logits."""
        return self.step_tokens * self.width * self.itemsize

    def chunked(self) -> None:
        """The current operation ran on them in chunks."""
        self.chunked_by = self.chunked_by or current_call.name or "a loss"
        if not self.takes_grad:
            reason = f"{self.chunked_by} ran in chunks of {self.chunk_size:,} tokens"
            self.reporter.note(Stage.CHUNKED, reason, with_grad=False)

    def materialized(self, operation: str) -> None:
        """Something needed them in full."""
        if not self.is_full:
            self.is_full = True
            self.reporter.retract(self)
            operation, line = current_call.name or operation, _users_line()
            is_weak = self.reporter.evidence in (Evidence.WIDTH, Evidence.WEIGHT)
            if (is_weak or operation in _LAYERS) and self.takes_grad and self.chunked_by is None:
                self.reporter.dismiss(f"its output goes to {operation} at {line}")
            reason = f"{operation} at {line} needs the full logits"
            self.reporter.note(Stage.FULL, reason, with_grad=self.takes_grad)

    def outlived_backward(self) -> None:
        """They were still alive after the backward pass, and were stored."""
        if not (self.is_full or self.reporter.stores_after_backward):
            self.reporter.stores_after_backward = True
            self.reporter.report()

    def backpropagated(self, *, in_full: bool) -> None:
        """A backward pass has reached the head, with a gradient as large as the logits or not."""
        self.is_backpropagated = True
        if in_full and not self.is_full:
            self.is_full = True
            reason = "a gradient as large as the logits is needed"
            self.reporter.note(Stage.FULL, reason, with_grad=True)
        if not self.is_full:
            for use in (self, *self.teachers):
                if use.chunked_by is not None and not use.is_full:
                    use.reporter.count(use)


class HeadReporter:
    """Keeps one head's row true.

    Attributes:
        replaces: The topic of a row that this head's first row makes untrue.
        is_large: Whether a training step has had more tokens than a chunk of the default size.
        has_failed: Whether fixkit's own code has failed on this head, which is then left alone.
        stores_after_backward: Whether chunked logits have been stored to release the weight.
    """

    def __init__(
        self, name: str, notify: Notify, policy: Policy, evidence: Evidence = Evidence.NAMED
    ) -> None:
        self.name = name
        self.notify = notify
        self.policy = policy
        self.evidence = evidence
        self.replaces = ""
        self.is_large = False
        self.has_failed = False
        self.stores_after_backward = False
        self._reasons: dict[bool, tuple[Stage, str]] = {}  # With gradients enabled, and without.
        self._largest: LogitsUse | None = None
        self._former_largest: LogitsUse | None = None
        self._reads_after_backward = False
        self._waiting: LogitsUse | None = None
        self._warning: Finding | None = None
        self._dismissal = ""

    @property
    def is_guess(self) -> bool:
        """Whether only its shape suggested that this is a head."""
        return self.evidence is not Evidence.NAMED

    @property
    def is_dismissed(self) -> bool:
        """Whether that guess has turned out wrong."""
        return bool(self._dismissal)

    @property
    def has_run(self) -> bool:
        """Whether anything is known of a call."""
        return bool(self._reasons or self._warning)

    def dismiss(self, reason: str) -> None:
        """A call shows that a guess is no head, unless a loss has run on it in chunks."""
        if self.is_guess and self._largest is None and not self._dismissal:
            self._dismissal = reason
            self.report()

    def missed(self) -> None:
        """A backward pass has reached a marked input. Its projection should have been seen."""
        if not self.has_reached(Stage.NO_GAIN, with_grad=True):
            self.note(Stage.FULL, self._reasons[True][1], with_grad=True)

    def has_reached(self, stage: Stage, *, with_grad: bool) -> bool:
        """Whether a reason at ``stage`` would be no news."""
        return with_grad in self._reasons and self._reasons[with_grad][0] >= stage

    def note(self, stage: Stage, reason: str, *, with_grad: bool) -> None:
        """Record what became of a call of the head. ``reason`` is a clause."""
        if not self.has_reached(stage, with_grad=with_grad):
            self._reasons[with_grad] = stage, reason
            self.report()

    def count(self, use: LogitsUse) -> None:
        """A training step has been through ``use`` without storing it."""
        if self._reads_after_backward:  # Metrics may yet need it in full: judge the step before.
            earlier, self._waiting = self._waiting, use
            if earlier is None or earlier.is_full:
                return
            use = earlier
        if self._largest is None or use.nbytes > self._largest.nbytes:
            self._former_largest, self._largest = self._largest, use
            self.report()

    def retract(self, use: LogitsUse) -> None:
        """``use`` is being stored after all."""
        if use is self._largest:
            self._largest, self._former_largest = self._former_largest, None
            self._reads_after_backward = True
            self.report()

    def would_defer(self, seen: str) -> None:
        """Under ``mode: observe``, a training step made logits that are large enough."""
        if self._warning is None:
            change = Finding("loss", "fixed", seen, "", _CHUNKED_KEY, self.name, "same_result")
            self._warning = self.policy.decide(change, "run the losses on them in chunks")
            self.report()

    def fault(self, error: Exception) -> None:
        """Report an error in fixkit's own code, after the work was done without it."""
        self.has_failed = True
        with safety_net(self.notify, "loss", "the chunked loss"):
            raise error
        self.note(Stage.FULL, "fixkit's own code failed", with_grad=True)

    def report(self) -> None:
        """Replace the head's row."""
        if replaced := self.replaces:  # With no key in its setting, it yields to the next row.
            self.replaces = ""
            self.notify(Finding("loss", "not_needed", "", setting="loss", topic=replaced))
        self.notify(self._warning or self._fixed_row() or self._not_chunked_row())

    def describe(self, tokens: int, width: int, itemsize: int, verb: str) -> str:
        """Return a sentence on the size of the logits."""
        size = f"{tokens:,} x {width:,} logits ({format_bytes(tokens * width * itemsize)})"
        return f"{self.name} {verb} {size} in a training step."

    def _fixed_row(self) -> Finding | None:
        if (use := self._largest) is None:
            return None
        seen = self.describe(use.step_tokens, use.width, use.itemsize, "would make")
        done = (
            f"{use.chunked_by} ran on them in chunks of {min(use.chunk_size, use.tokens):,} tokens."
        )
        if self.stores_after_backward:
            done += (
                " Those still alive after the backward pass are stored then, in less memory than "
                "a copy of the weight; drop the model's output before it to save that matmul."
            )
        if self.has_reached(Stage.FULL, with_grad=True):
            done += f" Not every step was chunked: {self._reasons[True][1]}."
        return Finding(
            "loss", "fixed", seen, done, _CHUNKED_KEY, self.name, "same_result", use.nbytes
        )

    def _not_chunked_row(self) -> Finding:
        if self._dismissal:
            seen = f"{self.name} is not taken for a language-model head: {self._dismissal}."
            done = "If it is one, name it in loss.head."
            return Finding("loss", "not_needed", seen, done, _NOT_CHUNKED_KEY, self.name)
        if self.is_large and self.has_reached(Stage.FULL, with_grad=True):
            seen = f"{self.name} makes large logits, and is not chunked: {self._reasons[True][1]}."
            done = "Training is as without fixkit, and saves no memory there."
            return Finding("loss", "warning", seen, done, _NOT_CHUNKED_KEY, self.name)
        if True in self._reasons:
            seen = f"{self.name} is not chunked in training: {self._reasons[True][1]}."
        else:
            seen = (
                f"{self.name} has made no logits that take a gradient. Large ones will be "
                "chunked, unless the model or trainer has a fused loss (Liger, Unsloth, TRL)."
            )
        done = ""
        if False in self._reasons and (
            True not in self._reasons or self._reasons[False][0] is Stage.CHUNKED
        ):
            done = f"Without gradients, as a teacher or in evaluation, {self._reasons[False][1]}."
        return Finding("loss", "not_needed", seen, done, _NOT_CHUNKED_KEY, self.name)


def _users_line() -> str:
    """Return the innermost line on the stack that is neither in torch nor in this library."""
    libraries = {"torch", _top_package(__name__)}
    frame: FrameType | None = sys._getframe()
    while frame is not None and _top_package(frame.f_globals.get("__name__")) in libraries:
        frame = frame.f_back
    if frame is None:
        return "the backward pass"
    folder, name = os.path.split(frame.f_code.co_filename)
    return f"{os.path.join(os.path.basename(folder), name)}:{frame.f_lineno}"


def _top_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
