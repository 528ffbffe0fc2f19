"""Checks the labels of each batch that a user's collator makes, and repairs what is proved wrong.

A repair that may be made runs on every batch, and depends on that batch alone. One that may not
only looks at the first few, to warn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fixkit.common.collator_code import masks_by_pad_id, named_columns
from fixkit.errors import FixkitError
from fixkit.faults import safety_net
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, LOSS_MASKS, MASK, POSITIONS
from fixkit.fixes.collate.labels.bos import doubled_bos_in_batch, with_one_bos
from fixkit.fixes.collate.labels.empty import LabelTokenCheck
from fixkit.fixes.collate.labels.eos import MaskedEosFinder
from fixkit.fixes.collate.labels.loss_masks import mask_keys, wrongly_trained
from fixkit.fixes.collate.model_info import ModelInfo, text_tokenizer
from fixkit.fixes.collate.samples import masked_fill, members, with_members
from fixkit.report.finding import Finding, Notify
from fixkit.report.policy import Policy

if TYPE_CHECKING:
    from fixkit.run import Run

_EOS = "collate.restore_eos"
_MASKS = "collate.apply_masks"
_BOS = "collate.single_bos"
_CHECKS = "the checks of the labels"
_FIRST_BATCHES = 4


class LabelRepair:
    """The label checks of one loader. It pickles, and holds neither the collator nor the data.

    Call ``snapshot`` before the collator, and the object itself after it.
    """

    def __init__(
        self,
        info: ModelInfo,
        notify: Notify,
        collate_fn: Callable[[Any], Any],
        *,
        policy: Policy = Policy(),  # noqa: B008 - It is frozen.
        restore_eos: bool = True,
        apply_masks: bool = True,
        single_bos: bool = True,
        own_loss: bool = False,
        lacks_pad: bool = False,
        decided_masks: Sequence[str] = (),
        empty: LabelTokenCheck | None = None,
    ) -> None:
        self._info = info
        self._notify = notify
        self._policy = policy
        self._own_loss = own_loss
        self._empty = empty
        self._batches = 0
        self._sent: set[Finding] = set()
        wanted = {
            _EOS: restore_eos and info.eos_ids and not info.masked_lm,
            _MASKS: apply_masks and not (info.masked_lm or info.encoder_decoder),
            _BOS: single_bos and info.bos_id is not None,
        }
        self._checks = {key for key, applies in wanted.items() if applies}
        # A tokenizer that lacks a pad token may get EOS as one when it first pads.
        pad_is_eos = _EOS in self._checks and (info.pad_id in info.eos_ids or lacks_pad)
        self._by_pad_id = pad_is_eos and masks_by_pad_id(collate_fn)
        self._find_eos = MaskedEosFinder(info, any_eos=self._by_pad_id or _EOS in policy.forced)
        proved = policy.forced | ({_EOS} if self._by_pad_id else set())
        self._repairs = self._checks & proved if policy.allows("changed_result") else set()
        # A trainer or a collator that knows of a mask has decided whether to apply it.
        decided = {*decided_masks, *named_columns(collate_fn, LOSS_MASKS)}
        self._masks = [key for key in LOSS_MASKS if _MASKS in policy.forced or key not in decided]

    @classmethod
    def of(
        cls, run: Run, info: ModelInfo, notify: Notify, collate_fn: Callable[[Any], Any]
    ) -> LabelRepair:
        """Return the checks that ``run`` asks for, for a loader with this collator."""
        settings = run.config.collate
        with safety_net(notify, "collate", _CHECKS):
            empty = None
            if settings.require_targets and run.train_data is not None:
                alone = run.sharding == "none"  # Another rank may have other data.
                empty = LabelTokenCheck(run.train_data, collate_fn, can_stop=run.own_loss and alone)
            return cls(
                info,
                notify,
                collate_fn,
                policy=run.policy,
                restore_eos=settings.restore_eos,
                apply_masks=settings.apply_masks,
                single_bos=settings.single_bos,
                own_loss=run.own_loss,
                lacks_pad=getattr(text_tokenizer(run.tokenizer), "pad_token_id", 0) is None,
                decided_masks=run.decided_masks,
                empty=empty,
            )
        return cls(info, notify, list, restore_eos=False, apply_masks=False, single_bos=False)

    @property
    def done(self) -> bool:
        """Whether every later batch will be left as it is, and not looked at."""
        return not self._checks and self._empty is None

    @property
    def saw_masked_eos(self) -> bool:
        """Whether an EOS was found among the padding."""
        return any(finding.setting == _EOS for finding in self._sent)

    def snapshot(self, samples: Sequence[Any]) -> Any:
        """Return what must be kept of ``samples``, in case the collator pads them in place."""
        if not self._checks:
            return None
        try:
            if _EOS in self._checks or (_MASKS in self._checks and mask_keys(samples, self._masks)):
                return _copies(samples)
        except Exception:
            with safety_net(self._notify, "collate", _CHECKS):
                raise
        return None

    def __call__(self, batch: Any, samples: Sequence[Any], snapshot: Any) -> Any:
        """Return ``batch``, or a repaired copy. It was collated from ``samples``.

        Raises:
            FixkitError: If it is certain that the training data has no label tokens.
        """
        if self.done:
            return batch
        repaired = batch
        try:
            if isinstance(batch, Mapping):
                repaired = self._repaired(batch, snapshot or samples)
            if self._empty is not None:
                self._require_label_tokens(self._empty, repaired, len(samples))
        except Exception:
            with safety_net(self._notify, "collate", _CHECKS):  # Too slow to enter each time.
                raise
            self._empty = None
        self._batches += 1
        if self._batches == _FIRST_BATCHES:
            self._checks = self._repairs
        return repaired

    def _repaired(self, batch: Any, samples: Sequence[Any]) -> Any:
        if _EOS in self._checks:
            batch = self._with_eos(batch, samples)
        if _MASKS in self._checks and LABELS in batch:
            batch = self._with_masks(batch, samples)
        return self._with_one_bos(batch) if _BOS in self._checks else batch

    def _with_eos(self, batch: Any, samples: Sequence[Any]) -> Any:
        masked = self._find_eos(batch, samples, thorough=self._batches < _FIRST_BATCHES)
        if masked is None:
            return batch
        off = f"If it is meant, set `{_EOS}: false`."
        if masked.by_samples:
            seen = "The samples themselves keep their EOS out of 'labels'."
            done = f"To teach the model to stop, mask by position, not by the pad id. {off}"
            self._warn(seen, done, _EOS, "eos masked by the samples")
        if masked.unsure:
            seen = "No EOS is in 'labels', and nothing tells a real one from padding."
            done = f"Give the samples an attention_mask, or do not pad them. {off}"
            self._warn(seen, done, _EOS, "ambiguous eos")
        if not masked.labels.any():
            return batch
        seen = "The collator masked the samples' real EOS in the labels, as it does the padding."
        done = "It is restored by position, so the model learns to stop."
        # The user's step may read a count or a mask that the collator made from the labels.
        is_proved = self._by_pad_id and (self._own_loss or not _adds_a_field(batch, samples))
        doubt = "" if is_proved else f"The model will not learn to stop. {off}"
        may = self._may(seen, done, _EOS, "restore the EOS by position", doubt)
        return masked.restored(batch) if may else batch

    def _with_masks(self, batch: Any, samples: Sequence[Any]) -> Any:
        keys = mask_keys(samples, self._masks)
        forced = _MASKS in self._policy.forced
        if not (forced or self._own_loss):  # A mask in the batch is there for the user's step.
            keys = [key for key in keys if key not in batch and not _adds_a_field(batch, samples)]
        if not keys:
            return batch
        wrong = wrongly_trained(batch, samples, keys)
        if wrong is None and forced:
            seen = f"The samples have {keys[0]!r}, but their tokens cannot be found in 'labels'."
            self._warn(seen, "Apply it in the collator.", _MASKS, f"unaligned {keys[0]}")
        if wrong is None or not wrong.any():
            return batch
        seen = f"The labels hold tokens that the samples' {keys[0]!r} rules out."
        doubt = f"If training on them is meant, set `{_MASKS}: false`."
        if not self._may(seen, "Those are not trained.", _MASKS, "apply the mask", doubt):
            return batch
        return with_members(batch, {LABELS: masked_fill(batch[LABELS], wrong, IGNORE)})

    def _with_one_bos(self, batch: Any) -> Any:
        info = self._info
        if not (doubled := doubled_bos_in_batch(batch, info)):
            return batch
        seen = "Samples start with two BOS tokens, as when a template and a tokenizer each add one."
        advice = "Tokenize rendered text with add_special_tokens=False, in inference too."
        if (single := with_one_bos(batch, doubled, info)) is None:
            done = f"Both stay, since other fields may count token positions. {advice}"
            self._warn(seen, done, _BOS, "two bos beside positions")
            return batch
        return single if self._may(seen, "One is dropped.", _BOS, "drop one", advice) else batch

    def _require_label_tokens(self, check: LabelTokenCheck, batch: Any, size: int) -> None:
        finding = check(batch, size)
        if check.done:
            self._empty = None
        if finding is None:
            return
        if finding.status == "stopped" and self._policy.observes:
            self._empty = None
            done = "`mode: observe` stops nothing. `mode: fix` would stop the run here."
            self._warn(finding.seen, done, finding.setting, finding.topic)
            return
        self._send(finding)
        if finding.status == "stopped":
            raise FixkitError(finding.seen)

    def _may(self, seen: str, done: str, setting: str, would: str, doubt: str) -> bool:
        """Report a change of the result, or the warning in its place. True if it may be made."""
        change = Finding("collate", "fixed", seen, done, setting, effect="changed_result")
        finding = self._policy.decide(change, would, doubt=doubt)
        self._send(finding)
        return finding is change

    def _warn(self, seen: str, done: str, setting: str, topic: str) -> None:
        self._send(Finding("collate", "warning", seen, done, setting, topic))

    def _send(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._notify(finding)


def _copies(samples: Sequence[Any]) -> list[Any]:
    """Copy the samples, quickly if they are all dicts with the first one's fields."""
    try:
        copies = list(map(dict.copy, samples))
        for key, value in copies[0].items():
            if type(value) is list:
                for each in copies:
                    each[key] = each[key][:]
    except (TypeError, LookupError):
        return list(map(_copy, samples))
    return copies


def _copy(sample: Any) -> Any:
    """Copy a sample and its lists, which a collator may extend. Arrays cannot grow."""
    if (fields := members(sample)) is None:
        return sample.copy() if type(sample) is list else sample
    return {key: value.copy() if type(value) is list else value for key, value in fields.items()}


def _adds_a_field(batch: Mapping[Any, Any], samples: Sequence[Any]) -> bool:
    """Whether the batch has a field of the collator's own, which may be made from any other."""
    given = members(samples[0]) or {}
    usual = (IDS, LABELS, MASK, POSITIONS, "token_type_ids")
    return any(name not in given and name not in usual for name in batch)
