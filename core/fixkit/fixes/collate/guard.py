"""The guard around a user's collator. It steps in only where that collator fails."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from fixkit.common.collators import CollatorWrapper
from fixkit.errors import FixkitError
from fixkit.fixes.collate.bos import doubled_rows, with_one_bos
from fixkit.fixes.collate.eos import Finder
from fixkit.fixes.collate.facts import Facts, layers
from fixkit.fixes.collate.limits import check_samples
from fixkit.fixes.collate.masks import mask_keys, wrongly_trained
from fixkit.fixes.collate.names import IGNORE, LABELS, MASK, TARGET_MASKS
from fixkit.fixes.collate.notices import listening
from fixkit.fixes.collate.plan import Plan
from fixkit.fixes.collate.retry import Retry, is_about_shapes, labels_fall_short
from fixkit.fixes.collate.targets import TargetSearch
from fixkit.fixes.collate.tracing import overwritten
from fixkit.fixes.collate.values import copied, outline, with_members
from fixkit.report.finding import Finding, Notify, Status

_PAD = "collate.pad_ragged"
_EOS = "collate.restore_eos"
_MASKS = "collate.apply_masks"
_BOS = "collate.single_bos"


class Guard(CollatorWrapper):
    """A ``collate_fn`` that calls another, and pickles if that one does.

    Attributes:
        collate_fn: The user's collator. Its public attributes can be read on the guard too.
    """

    def __init__(
        self,
        collate_fn: Callable[[Any], Any],
        facts: Facts,
        notify: Notify,
        *,
        pad_ragged: bool = True,
        repeat_entries: bool = True,
        restore_eos: bool = True,
        apply_masks: bool = True,
        single_bos: bool = True,
        train_data: Any = None,
    ) -> None:
        self.collate_fn = collate_fn
        self._facts = facts
        self._notify = _Once(notify)
        self._pad_ragged = pad_ragged
        self._restore_eos = restore_eos
        self._apply_masks = apply_masks
        self._single_bos = single_bos
        self._retry = Retry(collate_fn, facts, self._notify, repeat_entries)
        self._find_eos = Finder(facts)
        self._search = TargetSearch(train_data)
        # TRL's collators can be told to train on the prompt too.
        whole = any(getattr(c, "completion_only_loss", None) is False for c in layers(collate_fn))
        self._masks = [key for key in TARGET_MASKS if not (whole and "completion" in key)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "collate_fn":
            raise AttributeError(name)
        return getattr(self.collate_fn, name)

    def __call__(self, samples: Any) -> Any:
        with listening(self._notify):
            if not isinstance(samples, list | tuple) or not samples:
                return self.collate_fn(samples)
            try:
                batch = self._collate(samples)
            except FixkitError as error:
                self._say("stopped", str(error), "", "collate")
                raise
            try:
                self._search(batch, len(samples), self._collate)
            except FixkitError as error:
                self._say("stopped", str(error), "", "collate.require_targets")
                raise
            return batch

    def _collate(self, samples: Any) -> Any:
        try:
            check_samples(samples)
        except FixkitError as error:  # The user's collator may well cope.
            batch = self.collate_fn(samples)
            self._say("warning", str(error), "Such a batch is not checked.", "collate")
            return batch
        # The collator may change its samples. Arrays are copied only if a retry is possible.
        first = outline(samples[0])
        uneven = any(outline(sample) != first for sample in samples[1:])
        before = [copied(sample, arrays=uneven) for sample in samples]
        batch = self._with_eos(self._naming_missing_keys(samples, before), before)
        return self._with_one_bos(self._with_masks(batch, before))

    def _naming_missing_keys(self, samples: Any, before: list[Any]) -> Any:
        try:
            batch = self._stacked(samples, before)
        except KeyError as error:
            _require_in_every_row(error.args[0] if error.args else None, before)
            raise
        # The usual collators take their keys from the first row, and drop the others' labels.
        keyed = isinstance(batch, Mapping) and isinstance(before[0], Mapping)
        if keyed and LABELS not in batch and set(batch) <= {*before[0], MASK}:
            _require_in_every_row(LABELS, before)
        return batch

    def _stacked(self, samples: Any, before: list[Any]) -> Any:
        try:
            batch = self.collate_fn(samples)
        except Exception as error:
            plan = cache(lambda: Plan(before, self._facts))
            if is_about_shapes(error, plan) and self._may_pad(plan()):
                batch = self._retry(plan(), before)
                if batch is not None:
                    return batch
            raise
        if labels_fall_short(batch, self._facts):
            short = Plan(before, self._facts)
            if any(field.key == "labels" for field in short.tokens) and self._may_pad(short, True):
                short.widen(batch[MASK].shape[1])
                return self._retry.collate(short, short.tokens, before) or batch
        return batch

    def _may_pad(self, plan: Plan, needed: bool = False) -> bool:
        if not self._pad_ragged and (needed or plan.groups):
            seen = "The collator could not stack samples of different shapes."
            self._say("warning", seen, "Padding them is turned off.", _PAD)
        return self._pad_ragged

    def _with_eos(self, batch: Any, samples: list[Any]) -> Any:
        hidden = self._find_eos(batch, samples)
        if hidden is None:
            return batch
        if hidden.by_samples:
            self._say(
                "warning",
                "The pad token is EOS, and the samples themselves keep their EOS out of 'labels'.",
                "That is left alone. To teach the model to stop, mask by position, not by id.",
            )
        if hidden.unsure:
            self._say(
                "warning",
                "The pad token is EOS, and nothing tells a real EOS in 'input_ids' from padding.",
                "It stays out of 'labels'. Give the samples an attention_mask, or do not pad them.",
            )
        if not hidden.labels.any():
            return batch
        seen = "The pad token is EOS, so the collator masked the real EOS in the labels too."
        if not self._restore_eos:
            self._say(
                "warning", seen, "Restoring it is turned off; the model will not learn to stop."
            )
            return batch
        self._say("fixed", seen, "It is restored by position, so the model learns to stop.")
        return hidden.restored(batch)

    def _with_masks(self, batch: Any, samples: list[Any]) -> Any:
        facts = self._facts
        labelled = isinstance(batch, Mapping) and LABELS in batch
        if not labelled or facts.masked_lm or facts.encoder_decoder:
            return batch
        if not (keys := mask_keys(samples, self._masks)):
            return batch
        wrong = wrongly_trained(batch, samples, keys)
        if wrong is None:
            seen = f"The samples have {keys[0]!r}, but their tokens cannot be found in 'labels'."
            self._say("warning", seen, "Make sure that the collator applies it.", _MASKS)
        elif wrong.any():
            seen = f"The labels held tokens that the samples' {keys[0]!r} rules out."
            if self._apply_masks:
                self._say("fixed", seen, "Those are no longer trained.", _MASKS)
                return with_members(batch, {LABELS: overwritten(batch[LABELS], wrong, IGNORE)})
            self._say("warning", seen, "Applying it is turned off.", _MASKS)
        return batch

    def _with_one_bos(self, batch: Any) -> Any:
        if not (rows := doubled_rows(batch, self._facts)):
            return batch
        seen = "Samples start with two BOS tokens: one from their text, one from the tokenizer."
        mended = with_one_bos(batch, rows, self._facts) if self._single_bos else None
        if mended is None:
            self._say("warning", seen, "Tokenize with add_special_tokens=False.", _BOS)
            return batch
        self._say("fixed", seen, "One is dropped.", _BOS)
        return mended

    def _say(self, status: Status, seen: str, done: str, setting: str = _EOS) -> None:
        self._notify(Finding("collate", status, seen, done, setting))


def _require_in_every_row(key: Any, samples: list[Any]) -> None:
    has = [isinstance(sample, Mapping) and key in sample for sample in samples]
    if any(has) and not all(has):
        raise FixkitError(
            f"Row {has.index(False)} of the batch has no {key!r}, which row {has.index(True)} has. "
            "Give every row the same keys."
        )


class _Once:
    """A ``notify`` that sends each finding once."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._sent: set[Finding] = set()

    def __call__(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._notify(finding)
