"""Where a ``Collator``'s warnings go: to the report inside a trainer, else to ``warnings``."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass

from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.own_loss import OwnLoss
from fixkit.report.finding import Finding, Notify


@dataclass
class TrainerContext:
    """What is known of the trainer that a collator works for.

    Attributes:
        notify: Adds a finding to its report.
        info: Its model and tokenizer.
        own_loss: The model's own loss, if that is the one trained.
        single_bos: The config key of that name.
        was_read: Whether a ``Collator`` has asked for it.
    """

    notify: Notify
    info: ModelInfo
    own_loss: OwnLoss | None = None
    single_bos: bool = True
    was_read: bool = False


trainer_context: ContextVar[TrainerContext | None] = ContextVar("fixkit_trainer", default=None)
"""Set while a guard calls its collator, which may have a ``Collator`` anywhere inside it."""


def current_trainer() -> TrainerContext | None:
    """Return the context of the ``Guard`` that the caller runs inside, if any."""
    context = trainer_context.get()
    if context is not None:
        context.was_read = True
    return context


def in_trainer() -> bool:
    """Whether the caller runs inside a ``Guard``, which wraps a trainer's collators."""
    return current_trainer() is not None


class Reporter:
    """Issues a ``Collator``'s warnings, each once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, seen: str, done: str, topic: str = "") -> None:
        """Warn. In a report, a later warning on the same ``topic`` replaces this one."""
        finding = Finding("collate", "warning", seen, done, "collate", topic)
        if (trainer := current_trainer()) is not None:
            trainer.notify(finding)
        elif (topic or finding.message) not in self._given:
            self._given.add(topic or finding.message)
            warnings.warn(f"fixkit: {finding.message}", stacklevel=2)


class NotifyOnce:
    """A ``notify`` that sends each finding once."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._sent: set[Finding] = set()

    def __call__(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._notify(finding)
