"""The wrapper around a user's ``collate_fn``. It changes only batches that fail or are wrong."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from fixkit.common.collators import CollatorWrapper, SplitBatch
from fixkit.faults import safety_net
from fixkit.fixes.collate.backup import ALL_LEVELS, Backup
from fixkit.fixes.collate.labels.first_batches import FirstBatches
from fixkit.fixes.collate.labels.repair import LabelRepair
from fixkit.fixes.collate.reporting import TrainerContext, trainer_context
from fixkit.fixes.collate.rescue import PAD_RAGGED, Rescue, RescueSettings
from fixkit.fixes.collate.shown_sample import ShownSample
from fixkit.report.policy import Policy

_FIRST_BATCHES = 3
_BACKUP = "a copy of the samples"


class GuardedCall:
    """Calls a user's collator, and checks its result or rescues the batch.

    The first few batches are watched: their samples are backed up, and the result is looked at.
    That goes on only for a collator that changes its samples, or that had a batch rescued.
    For any other, once the label checks are over too, nothing is left but the call.
    """

    _first: FirstBatches | None = None  # For one that an earlier release pickled.

    def __init__(
        self,
        collate_fn: Callable[..., Any],
        context: TrainerContext,
        settings: RescueSettings,
        labels: LabelRepair,
        show: ShownSample | None = None,
        first: FirstBatches | None = None,
    ) -> None:
        self.collate_fn = collate_fn
        self._notify = context.notify
        # Under observe, a Collator must do what it does outside a trainer.
        self._context = None if settings.policy.observes else context
        self._labels = labels
        self._show = show
        self._first = first
        self._rescue = Rescue(context, settings)
        self._to_watch = _FIRST_BATCHES
        self._backup_levels = 0
        self._has_rescued = False
        self._only_calls = False

    def collate(self, *args: Any, **kwargs: Any) -> Any:
        """Return the batch for a list of samples."""
        if not self._only_calls:
            samples = _samples_in(args, kwargs)
            if not samples:
                return self.collate_fn(*args, **kwargs)
            first = self._first
            given = () if first is None else list(samples)  # The collator may empty the list.
            batch = self._checked(samples)
            if first is not None:
                first(batch, given, masks_eos=self._labels.saw_masked_eos)
                self._first = None if first.done else first
            show, self._show = self._show, None
            if show is not None:
                show(batch, self.collate_fn)
            return batch
        try:
            return self.collate_fn(*args, **kwargs)
        except Exception as error:
            samples = _samples_in(args, kwargs)
            rescued = self._rescue.after_error(self.collate_fn, samples, None, error)
            if rescued is None:
                raise
        return self._after_rescue(rescued, samples)

    def _checked(self, samples: Sequence[Any]) -> Any:
        backup = self._back_up(samples) if self._to_watch or self._backup_levels else None
        snapshot = self._labels.snapshot(samples)
        token = trainer_context.set(self._context)
        try:
            batch = self.collate_fn(samples)
        except Exception as error:
            rescued = self._rescue.after_error(self.collate_fn, samples, backup, error)
            if rescued is None:
                raise
        else:
            rescued = None if backup is None else self._watch(batch, samples, backup)
        finally:
            trainer_context.reset(token)
        if rescued is not None:
            return self._after_rescue(rescued, samples if backup is None else backup.samples)
        batch = self._labels(batch, samples, snapshot)
        has_reader = self._context is not None and self._context.was_read
        busy = self._to_watch or self._backup_levels or has_reader or self._first
        self._only_calls = not busy and self._labels.done
        return batch

    def _after_rescue(self, batch: Any, samples: Sequence[Any]) -> Any:
        self._has_rescued, self._only_calls, self._backup_levels = True, False, ALL_LEVELS
        return self._repaired(batch, list(samples))

    def _back_up(self, samples: Any) -> Backup | None:
        if not self._to_watch:
            return Backup(samples, self._backup_levels)
        with safety_net(self._notify, "collate", _BACKUP):
            return Backup(samples, ALL_LEVELS)
        self._to_watch = self._backup_levels = 0
        return None

    def _watch(self, batch: Any, samples: Any, backup: Backup) -> Any:
        """Look at a batch that stacked. Return another in its place if the model cannot take it."""
        if self._to_watch:
            self._to_watch -= 1
            with safety_net(self._notify, "collate", _BACKUP):
                self._backup_levels = max(self._backup_levels, backup.changed_levels(samples))
        elif not self._has_rescued:
            return None
        return self._rescue.if_labels_are_narrow(batch)

    def _repaired(self, batch: Any, samples: list[Any]) -> Any:
        if not isinstance(batch, SplitBatch):
            return self._labels(batch, samples, self._labels.snapshot(samples))
        groups = ([samples[index] for index in indices] for indices in batch.indices)
        parts = list(map(self._repaired, batch.parts, groups))
        return SplitBatch(parts, batch.indices, batch.cause, samples)


def _samples_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Return the samples of a loader's call. Any other call has none, and is only passed on."""
    return args[0] if len(args) == 1 and not kwargs and isinstance(args[0], list | tuple) else ()


class Guard(CollatorWrapper):
    """A ``collate_fn`` that stands in for the user's. It pickles if that one does.

    Attributes are read, set and deleted on the user's collator, and ``isinstance`` sees its class.
    """

    __slots__ = ("__call__", "_fixkit_call")
    __call__: Callable[..., Any]
    _fixkit_call: GuardedCall

    def __init__(self, call: GuardedCall) -> None:
        object.__setattr__(self, "_fixkit_call", call)
        object.__setattr__(self, "__call__", call.collate)  # As a slot, it saves a Python call.

    @property
    def __wrapped__(self) -> Any:
        return self._fixkit_call.collate_fn

    @property
    def collate_fn(self) -> Any:  # type: ignore[override]
        """The user's collator, unless that has an attribute of this name itself."""
        return getattr(self.__wrapped__, "collate_fn", self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self.__wrapped__.__dict__

    def __getattr__(self, name: str) -> Any:
        if name in ("_fixkit_call", "__wrapped__"):  # It is being unpickled.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Guard) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __copy__(self) -> "Guard":
        call = copy.copy(self._fixkit_call)
        call.collate_fn = copy.copy(call.collate_fn)
        return Guard(call)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guard":
        guard = memo[id(self)] = object.__new__(Guard)
        guard.__setstate__(copy.deepcopy(self._fixkit_call, memo))
        return guard

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The call is state, not an argument, since the collator may refer to its loader.
        return _blank, (), self._fixkit_call

    def __setstate__(self, state: GuardedCall | dict[str, Any]) -> None:
        Guard.__init__(self, _from_first_release(state) if isinstance(state, dict) else state)


def _blank() -> Guard:
    # Pickles refer to this function by name.
    return object.__new__(Guard)


def _from_first_release(state: dict[str, Any]) -> GuardedCall:
    """Rebuild a guard that fixkit 0.1 pickled. It knows no step, so it pads tokens as it did."""
    collate_fn, info, notify = state["collate_fn"], state["_facts"], state["_notify"]
    pads = state["_pad_ragged"]
    settings = RescueSettings(Policy(forced=frozenset({PAD_RAGGED})), enabled=pads)
    keys = {key: state[f"_{key}"] for key in ("restore_eos", "apply_masks", "single_bos")}
    labels = LabelRepair(info, notify, collate_fn, **keys)
    return GuardedCall(collate_fn, TrainerContext(notify, info), settings, labels)
