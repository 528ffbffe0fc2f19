"""What the guard does with samples that their collator cannot stack.

Each sample is collated alone, and the results are checked. They are then padded, where that is
provably ignored or the user gave the values; or run apart; or the run stops.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fixkit.common.collators import SplitBatch
from fixkit.common.rng import preserve_rng_state
from fixkit.errors import FixkitError
from fixkit.faults import no_safety_net, safety_net
from fixkit.fixes.collate.backup import Backup, survives_failure
from fixkit.fixes.collate.bad_data import LabelLengths, check_labels_are_kept, check_parts
from fixkit.fixes.collate.fields import IDS, LABELS
from fixkit.fixes.collate.fill import SamplePadder, changed_fields
from fixkit.fixes.collate.limits import check_samples
from fixkit.fixes.collate.merge import joins_rows, merged, merged_tokens, rows_if_labels_are_narrow
from fixkit.fixes.collate.own_loss import OwnLoss
from fixkit.fixes.collate.reporting import TrainerContext
from fixkit.fixes.collate.samples import copied
from fixkit.fixes.collate.shapes import evened, ragged_fields
from fixkit.report.finding import Effect, Finding, Status
from fixkit.report.policy import Policy

PAD_RAGGED = "collate.pad_ragged"
FILL = "collate.fill"
_REPEAT = "collate.repeat_entries"
_RAGGED = "The collator cannot stack samples of different shapes."
_LOST = "the rescue of samples that will not stack"

CollateFn = Callable[[Any], Any]


@dataclass(frozen=True)
class RescueSettings:
    """What the config and the adapter allow.

    Attributes:
        policy: The mode, and the keys that the user wrote.
        enabled: ``collate.pad_ragged``.
        fill: ``collate.fill``, with positions as text.
        runs_apart: Whether the adapter can run a ``SplitBatch``.
    """

    policy: Policy
    enabled: bool = True
    fill: Mapping[str, float] = field(default_factory=dict)
    runs_apart: bool = False


class Rescue:
    """Makes a batch of samples that will not stack, or says why none can be made."""

    def __init__(self, context: TrainerContext, settings: RescueSettings) -> None:
        self._context = context
        self._settings = settings
        self._label_lengths = LabelLengths()
        self._survives_failure = False

    def after_error(
        self, collate_fn: CollateFn, samples: Sequence[Any], backup: Backup | None, error: Exception
    ) -> Any:
        """Return a batch or a ``SplitBatch``. None means that ``error`` should go on."""
        if isinstance(error, FixkitError):
            if not self._settings.policy.observes:
                self._report("stopped", str(error), "", "collate")
            return None
        own, levels = (list(samples), 0) if backup is None else (backup.samples, backup.levels)
        with safety_net(self._context.notify, "collate", _LOST):
            if len(own) < 2 or not _can_be_read(own):
                return None
            if not self._is_allowed:
                if names := ragged_fields(own):
                    self._decline(
                        f"The collator raised on samples that differ in {_listed(names)}."
                    )
                return None
            try:
                self._require_intact(collate_fn, own, levels)
                return self._rescued(collate_fn, own, error)
            except FixkitError as stop:
                message = str(stop)
            self._report("stopped", message, "", "collate")
            raise FixkitError(f"{message} The collator raised {_cause(error)}") from error
        return None

    def if_labels_are_narrow(self, batch: Any) -> Any:
        """Return a batch in place of one whose ids were padded wider than its labels, or None.

        Such a batch stacks if its samples have one length, but a per-token loss raises on it.
        """
        loss = self._context.own_loss
        if loss is None or not loss.per_token:
            return None
        with safety_net(self._context.notify, "collate", _LOST):
            rows = rows_if_labels_are_narrow(batch)
            padded = None if rows is None else self._padded_tokens(rows)
            if padded is None or padded[LABELS].shape != padded[IDS].shape:
                return None
            seen = "The collator pads 'input_ids' wider than 'labels'."
            if not self._is_allowed:
                self._decline(seen)
                return None
            self._report("fixed", seen, "The labels are padded with -100.", PAD_RAGGED)
            return padded
        return None

    @property
    def _is_allowed(self) -> bool:
        return self._settings.enabled and self._settings.policy.allows("rescued")

    def _decline(self, seen: str) -> None:
        if self._settings.enabled:
            change = Finding("collate", "fixed", seen, setting=PAD_RAGGED, effect="rescued")
            would = "check the samples, and pad them or run them apart where that is right"
            self._context.notify(self._settings.policy.decide(change, would))
        else:
            self._report("warning", seen, "Padding is turned off.", PAD_RAGGED)

    def _require_intact(self, collate_fn: CollateFn, samples: list[Any], levels: int) -> None:
        if self._survives_failure:
            return
        with preserve_rng_state():
            self._survives_failure = survives_failure(collate_fn, samples, levels)
        if not self._survives_failure:
            raise FixkitError(
                "The collator changed its samples in place before it failed, so they cannot be "
                "collated again. Pad in the collator, or let it work on copies."
            )

    def _rescued(self, collate_fn: CollateFn, samples: list[Any], error: Exception) -> Any:
        parts = self._each_alone(collate_fn, samples)
        if parts is None:
            return None
        check_parts(parts, samples)
        if not _fails_for_shapes(collate_fn, samples, parts):
            return None
        check_labels_are_kept(collate_fn, parts, samples)
        doubt = self._misaligned(parts)
        if doubt is None and (batch := self._padded(collate_fn, samples, parts)) is not None:
            return batch

        names = _fields_to_fill(samples, parts)
        lacking = [name for name in names if name not in self._settings.fill]
        if not self._settings.runs_apart:
            raise doubt or FixkitError(_cannot_pad(names, lacking))
        if self._settings.fill:
            why = str(doubt) if doubt else _why_not_filled(lacking)
            seen = f"`{FILL}` is set, but some batches cannot be padded with it. {why}"
            self._report("warning", seen, "Their samples are run apart.", FILL, "fill")
        return SplitBatch(parts, [[index] for index in range(len(parts))], _cause(error))

    def _each_alone(self, collate_fn: CollateFn, samples: list[Any]) -> list[Any] | None:
        """Return the parts. None if no sample collates alone: then none is to blame."""
        parts, failures = [], []
        for index, sample in enumerate(samples):
            try:
                parts.append(collate_fn([copied(sample)]))
            except Exception as failure:
                failures.append((index, failure))
        if not failures:
            return parts
        if not parts:
            return None
        index, own_error = failures[0]
        seen = f"Sample {index} of the batch fails in the collator even alone."
        self._report("stopped", f"{seen} It raised {_cause(own_error)}", "", "collate")
        if hasattr(own_error, "add_note"):
            own_error.add_note(f"fixkit: {seen}")
        with no_safety_net():
            raise own_error

    def _misaligned(self, parts: list[Any]) -> FixkitError | None:
        """Stop at misaligned labels. Where the model may have a decoder, return the error."""
        info, loss = self._context.info, self._context.own_loss
        if info.encoder_decoder or (loss is not None and not loss.per_token):
            return None
        problem = self._label_lengths.problem(
            parts, self._settings.fill, per_token=loss is not None
        )
        if problem is not None and (info.causal or info.encoder_only):
            raise problem
        if problem is None or PAD_RAGGED in self._settings.policy.forced:
            return None
        return FixkitError(f"{problem} If it has a length of its own, set `{PAD_RAGGED}: true`.")

    def _padded(self, collate_fn: CollateFn, samples: list[Any], parts: list[Any]) -> Any:
        batch = self._padded_tokens(parts)
        if batch is not None and _joins_rows(collate_fn, samples[0], parts[0]):
            done = "Each is collated alone, and the results are padded on the right and masked."
            self._report("fixed", _RAGGED, done, PAD_RAGGED)
            return batch
        fill, repeats = self._settings.fill, _REPEAT in self._settings.policy.forced
        batch = _filled(collate_fn, samples, parts, fill, repeats) if fill or repeats else None
        if batch is None and fill:  # It may name the collator's fields, and not the samples'.
            batch = merged(parts, fill)
            if batch is not None and not _joins_rows(collate_fn, samples[0], parts[0]):
                return None
        if batch is not None:
            done = "They are padded as the config says. The step must ignore that padding."
            self._report("fixed", _RAGGED, done, FILL if fill else _REPEAT)
        return batch

    def _padded_tokens(self, parts: list[Any]) -> Any:
        info, loss, fill = self._context.info, self._context.own_loss, self._settings.fill
        if loss is not None and loss.pad_id is not None:
            return merged_tokens(parts, fill, info, loss, proved=True)
        if PAD_RAGGED in self._settings.policy.forced:
            assumed = OwnLoss(per_token=info.causal, pad_id=info.pad_id)
            return merged_tokens(parts, fill, info, assumed, proved=False)
        return None

    def _report(self, status: Status, seen: str, done: str, setting: str, topic: str = "") -> None:
        effect: Effect = "rescued" if status == "fixed" else "none"
        self._context.notify(Finding("collate", status, seen, done, setting, topic, effect))


def _can_be_read(samples: list[Any]) -> bool:
    try:
        check_samples(samples)
    except FixkitError:
        return False
    return True


def _attempt(collate_fn: CollateFn, samples: Sequence[Any]) -> Any:
    """Return the batch for copies of the samples, or None. It draws no random numbers."""
    copies = [copied(sample) for sample in samples]
    with preserve_rng_state(), contextlib.suppress(Exception):  # That it raises is the answer.
        return collate_fn(copies)
    return None


def _fails_for_shapes(collate_fn: CollateFn, samples: list[Any], parts: list[Any]) -> bool:
    """Whether the collator takes the batch once its shapes are equal. If not, it has a reason."""
    even = evened(samples)
    if even is not None:
        if _attempt(collate_fn, even) is not None:
            return True
        alone = [_attempt(collate_fn, [sample]) for sample in even]
        if all(part is not None for part in alone):  # Otherwise the swap broke them.
            parts = alone
    # The collator may make fields of different shapes itself, as from text or images.
    if not ragged_fields(parts):
        return False
    return _attempt(collate_fn, [samples[0]] * len(samples)) is not None


def _joins_rows(collate_fn: CollateFn, sample: Any, part: Any) -> bool:
    return joins_rows(part, _attempt(collate_fn, [sample, sample]))


def _filled(
    collate_fn: CollateFn,
    samples: list[Any],
    parts: list[Any],
    fill: Mapping[str, float],
    repeat_entries: bool,
) -> Any:
    """Return the collator's batch for padded samples. None if it raises or misreads the padding."""
    padded = SamplePadder(fill, repeat_entries)(samples)
    try:
        batch = collate_fn([copied(sample) for sample in padded])
    except Exception:  # Another field differs too.
        return None
    if changed := changed_fields(parts, batch, fill):
        if set(map(str, changed)) & set(ragged_fields(parts)):
            return None
        # A field of one shape may depend on the other samples, or on chance, but not on padding.
        for sample, longer in zip(samples, padded, strict=True):
            alone = _attempt(collate_fn, [sample])
            if changed_fields([alone], _attempt(collate_fn, [longer]), fill):
                return None
    return batch


def _fields_to_fill(samples: list[Any], parts: list[Any]) -> list[str]:
    """Return the fields that differ, without those that the collator drops."""
    given, made = ragged_fields(samples), ragged_fields(parts)
    return given if given and not set(given) & set(made) else made


def _cannot_pad(names: list[str], lacking: list[str]) -> str:
    seen = f"The samples differ in the shape of {_listed(names)}."
    if not lacking:
        return f"{seen} {_why_not_filled(lacking)} Pad in the collator, or use a batch size of 1."
    example = ", ".join(f"{name}: ..." for name in names)
    return (
        f"{seen} fixkit cannot tell whether the code that reads the batch ignores padding, nor run "
        f"the samples apart in this loop. If it does, give the pad values in `{FILL}`, as in "
        f"{{{example}}}. Otherwise pad in the collator, or use a batch size of 1."
    )


def _why_not_filled(lacking: list[str]) -> str:
    if lacking:
        return f"It has no value for {_listed(lacking)}."
    return (
        f"With the values of `{FILL}` the collator still fails, or makes other fields from the "
        f"padding. Lists with different numbers of entries also need `{_REPEAT}: true`."
    )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
