"""The wrapper around a user's ``collate_fn``. It changes only batches that fail or are wrong."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from fixkit.common.collators import CollatorWrapper, SplitBatch
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IGNORE, LABELS, LOSS_MASKS, MASK
from fixkit.fixes.collate.labels.bos import doubled_bos_in_batch, with_one_bos
from fixkit.fixes.collate.labels.empty import LabelTokenCheck
from fixkit.fixes.collate.labels.eos import MaskedEosFinder
from fixkit.fixes.collate.labels.loss_masks import mask_keys, wrongly_trained
from fixkit.fixes.collate.limits import check_samples
from fixkit.fixes.collate.model_info import ModelInfo, nested_collators
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.reporting import NotifyOnce, listening
from fixkit.fixes.collate.retry import Retry, is_shape_error, labels_too_short
from fixkit.fixes.collate.retry_padding import PaddingPlan
from fixkit.fixes.collate.samples import copied, masked_fill, shapes_of, with_members
from fixkit.report.finding import Finding, Notify, Status

_PAD = "collate.pad_ragged"
_EOS = "collate.restore_eos"
_MASKS = "collate.apply_masks"
_BOS = "collate.single_bos"


class Guard(CollatorWrapper, RenamedAttributes):
    """A ``collate_fn`` that calls the user's, and checks its result. It pickles if that one does.

    Attributes:
        collate_fn: The user's collator. Its public attributes can be read on the guard too.
    """

    _runs_apart = False

    def __init__(
        self,
        collate_fn: Callable[[Any], Any],
        info: ModelInfo,
        notify: Notify,
        *,
        pad_ragged: bool = True,
        repeat_entries: bool = True,
        restore_eos: bool = True,
        apply_masks: bool = True,
        single_bos: bool = True,
        train_data: Any = None,
        runs_apart: bool = False,
    ) -> None:
        self._runs_apart = runs_apart
        self.collate_fn = collate_fn
        self._info = info
        self._notify = NotifyOnce(notify)
        self._pad_ragged = pad_ragged
        self._restore_eos = restore_eos
        self._apply_masks = apply_masks
        self._single_bos = single_bos
        self._retry = Retry(collate_fn, info, self._notify, repeat_entries)
        self._find_eos = MaskedEosFinder(info)
        self._search = LabelTokenCheck(train_data)
        # TRL's collators can be told to train on the prompt too.
        whole = any(
            getattr(c, "completion_only_loss", None) is False for c in nested_collators(collate_fn)
        )
        self._masks = [key for key in LOSS_MASKS if not (whole and "completion" in key)]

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
                self._add_finding("stopped", str(error), "", "collate")
                raise
            if isinstance(batch, SplitBatch):
                return batch
            try:
                self._search(batch, len(samples), self._collate)
            except FixkitError as error:
                self._add_finding("stopped", str(error), "", "collate.require_targets")
                raise
            return batch

    def _collate(self, samples: Any) -> Any:
        try:
            check_samples(samples)
        except FixkitError as error:  # The user's collator may still handle it.
            batch = self.collate_fn(samples)
            self._add_finding("warning", str(error), "Such a batch is not checked.", "collate")
            return batch
        # The collator may change its samples. Arrays are copied only if a retry is possible.
        first = shapes_of(samples[0])
        uneven = any(shapes_of(sample) != first for sample in samples[1:])
        before = [copied(sample, arrays=uneven) for sample in samples]
        batch = self._naming_missing_keys(samples, before)
        if isinstance(batch, SplitBatch):
            return batch
        batch = self._with_eos(batch, before)
        return self._with_one_bos(self._with_masks(batch, before))

    def _naming_missing_keys(self, samples: Any, before: list[Any]) -> Any:
        try:
            batch = self._stacked(samples, before)
        except KeyError as error:
            _require_in_every_sample(error.args[0] if error.args else None, before)
            raise
        # Most collators take their keys from the first sample, and drop the others' labels.
        keyed = isinstance(batch, Mapping) and isinstance(before[0], Mapping)
        if keyed and LABELS not in batch and set(batch) <= {*before[0], MASK}:
            _require_in_every_sample(LABELS, before)
        return batch

    def _stacked(self, samples: Any, before: list[Any]) -> Any:
        try:
            batch = self.collate_fn(samples)
        except Exception as error:
            if self._runs_apart and self._pad_ragged and len(samples) > 1:
                parts = [self.collate_fn([sample]) for sample in before]
                indices = [[index] for index in range(len(parts))]
                return SplitBatch(parts, indices, f"{type(error).__name__}: {error}", before)
            plan = cache(lambda: PaddingPlan(before, self._info))
            if is_shape_error(error, plan) and self._may_pad(plan()):
                batch = self._retry(plan(), before)
                if batch is not None:
                    return batch
            raise
        if labels_too_short(batch, self._info):
            short = PaddingPlan(before, self._info)
            if any(field.key == "labels" for field in short.tokens) and self._may_pad(short, True):
                short.widen(batch[MASK].shape[1])
                return self._retry.collate(short, short.tokens, before) or batch
        return batch

    def _may_pad(self, plan: PaddingPlan, needed: bool = False) -> bool:
        if not self._pad_ragged and (needed or plan.groups):
            seen = "The collator could not stack samples of different shapes."
            self._add_finding("warning", seen, "Padding them is turned off.", _PAD)
        return self._pad_ragged

    def _with_eos(self, batch: Any, samples: list[Any]) -> Any:
        masked = self._find_eos(batch, samples)
        if masked is None:
            return batch
        if masked.by_samples:
            self._add_finding(
                "warning",
                "The pad token is EOS, and the samples themselves keep their EOS out of 'labels'.",
                "That is left alone. To teach the model to stop, mask by position, not by id.",
                topic="eos masked by the samples",
            )
        if masked.unsure:
            self._add_finding(
                "warning",
                "The pad token is EOS, and nothing tells a real EOS in 'input_ids' from padding.",
                "It stays out of 'labels'. Give the samples an attention_mask, or do not pad them.",
                topic="ambiguous eos",
            )
        if not masked.labels.any():
            return batch
        seen = "The pad token is EOS, so the collator masked the real EOS in the labels too."
        if not self._restore_eos:
            self._add_finding(
                "warning", seen, "Restoring it is turned off; the model will not learn to stop."
            )
            return batch
        self._add_finding("fixed", seen, "It is restored by position, so the model learns to stop.")
        return masked.restored(batch)

    def _with_masks(self, batch: Any, samples: list[Any]) -> Any:
        info = self._info
        labelled = isinstance(batch, Mapping) and LABELS in batch
        if not labelled or info.masked_lm or info.encoder_decoder:
            return batch
        if not (keys := mask_keys(samples, self._masks)):
            return batch
        wrong = wrongly_trained(batch, samples, keys)
        if wrong is None:
            seen = f"The samples have {keys[0]!r}, but their tokens cannot be found in 'labels'."
            self._add_finding(
                "warning",
                seen,
                "Make sure that the collator applies it.",
                _MASKS,
                f"unaligned {keys[0]}",
            )
        elif wrong.any():
            seen = f"The labels held tokens that the samples' {keys[0]!r} rules out."
            if self._apply_masks:
                self._add_finding("fixed", seen, "Those are no longer trained.", _MASKS)
                return with_members(batch, {LABELS: masked_fill(batch[LABELS], wrong, IGNORE)})
            self._add_finding("warning", seen, "Applying it is turned off.", _MASKS)
        return batch

    def _with_one_bos(self, batch: Any) -> Any:
        if not (doubled := doubled_bos_in_batch(batch, self._info)):
            return batch
        seen = "Samples start with two BOS tokens: one from their text, one from the tokenizer."
        fixed = with_one_bos(batch, doubled, self._info) if self._single_bos else None
        if fixed is None:
            self._add_finding("warning", seen, "Tokenize with add_special_tokens=False.", _BOS)
            return batch
        self._add_finding("fixed", seen, "One is dropped.", _BOS)
        return fixed

    def _add_finding(
        self, status: Status, seen: str, done: str, setting: str = _EOS, topic: str = ""
    ) -> None:
        self._notify(Finding("collate", status, seen, done, setting, topic))


def _require_in_every_sample(key: Any, samples: list[Any]) -> None:
    has = [isinstance(sample, Mapping) and key in sample for sample in samples]
    if any(has) and not all(has):
        raise FixkitError(
            f"Sample {has.index(False)} of the batch has no {key!r}, which sample "
            f"{has.index(True)} has. Give every sample the same keys."
        )
