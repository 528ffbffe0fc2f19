"""The checks of a loader's first batches. They name what is wrong, and change nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fixkit.common.collators import SplitBatch
from fixkit.common.datasets import is_stored, is_table
from fixkit.faults import safety_net
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS
from fixkit.fixes.collate.labels import no_eos, problems
from fixkit.fixes.collate.labels.eos import Sample
from fixkit.fixes.collate.labels.expected import Expected, read_expected
from fixkit.fixes.collate.model_info import ModelInfo, innermost, nested_collators
from fixkit.fixes.collate.samples import as_matrix, is_integer, is_sequence
from fixkit.report.finding import Finding, Notify

if TYPE_CHECKING:
    from fixkit.run import Run

CHECKS = "the checks of the first batches"
BATCHES = 4

_READ_AHEAD = 100_000
_KEEP_LENGTHS = ("transformers.data.", "transformers.trainer_utils", "torch.", "fixkit_hf.")


class FirstBatches:
    """Checks what a collator returns, until ``done``. It pickles.

    Args:
        info: What is known of the model.
        notify: Gets each kind of warning once.
        model: What the model expects, if the batches go unchanged to its own loss.
        eos: The check for an EOS, if it is wanted.
        training: Whether the model is trained on these batches.
    """

    def __init__(
        self,
        info: ModelInfo,
        notify: Notify,
        model: Expected | None,
        eos: no_eos.EosCheck | None,
        *,
        training: bool,
    ) -> None:
        self._info, self._notify, self._model, self._eos = info, notify, model, eos
        self._training = training
        self._batches = self._samples = 0
        self._topics: set[str] = set()
        self.done = False

    @classmethod
    def of(
        cls, run: Run, info: ModelInfo, notify: Notify, collate_fn: object, *, own_loss: bool
    ) -> FirstBatches | None:
        """Return the checks for a loader of ``run``. Report a stored sample that is too long."""
        settings, data = run.config.collate, run.train_data
        if not settings.check_labels:
            return None
        with safety_net(notify, "collate", CHECKS):
            held = (getattr(layer, "tokenizer", None) for layer in nested_collators(collate_fn))
            tokenizer = next((t for t in held if t is not None), run.tokenizer)
            model = read_expected(innermost(run.model), tokenizer) if own_loss else None
            wants_eos = data is not None and settings.expect_eos and settings.restore_eos
            eos = no_eos.EosCheck(info, tokenizer, [data]) if wants_eos else None
            checks = cls(info, notify, model, eos, training=data is not None)
            if model is not None and is_stored(data) and _keeps_lengths(collate_fn):
                checks._send(_too_long_in(data, model))
            return checks
        return None

    def __call__(self, batch: Any, samples: Sequence[Any], *, masks_eos: bool = False) -> None:
        """Check a batch. ``masks_eos`` says that the samples were seen to have an EOS."""
        self._batches, self._samples = self._batches + 1, self._samples + len(samples)
        self.done = self._batches >= BATCHES and self._samples >= no_eos.SAMPLES
        self._eos = None if masks_eos else self._eos
        parts = [(batch, samples)]
        if isinstance(batch, SplitBatch):
            groups = ([samples[index] for index in indices] for indices in batch.indices)
            parts = list(zip(batch.parts, groups, strict=True))
        with safety_net(self._notify, "collate", CHECKS) as attempt:
            for part, own in parts:
                if isinstance(part, Mapping):
                    self._send(*self._problems(part, [Sample(sample) for sample in own]))
        self.done |= attempt.failed

    def _problems(self, batch: Any, samples: list[Sample]) -> Iterator[Finding | None]:
        model = self._model
        if model is not None:
            yield from problems.fatal_problems(batch, model)
        if not self._info.masked_lm:
            yield _discarded(batch, samples, self._info)
        if self._eos is not None:
            yield self._eos(batch)
        if model is not None and model.task and self._training:
            if batch.get(LABELS) is None:
                given = samples[0].fields.get(LABELS) is not None
                yield problems.missing_labels(batch, model, discarded=given)
            yield from problems.silent_problems(batch, model, self._info.pad_id)

    def _send(self, *findings: Finding | None) -> None:
        for finding in findings:
            if finding is not None and finding.topic not in self._topics:
                self._topics.add(finding.topic)
                self._notify(finding)


def _discarded(batch: Mapping[str, Any], samples: list[Sample], info: ModelInfo) -> Finding | None:
    """Find a collator that trains every token of samples whose own labels say otherwise."""
    ids, labels = as_matrix(batch.get(IDS)), as_matrix(batch.get(LABELS))
    if ids is None or labels is None or ids.shape != labels.shape or len(ids) != len(samples):
        return None
    idle = {IGNORE, info.pad_id, *info.eos_ids}  # Collators add, mask and restore these.

    def text(values: Any) -> list[int]:
        return [value for value in values.tolist() if value not in idle]

    for row, sample in enumerate(samples):
        given = sample.vector(LABELS)
        if sample.ids is None or given is None or not is_integer(given):
            continue
        tokens, made, wanted = text(sample.ids), text(labels[row]), text(given)
        if made not in (tokens, tokens[1:]):
            continue
        seen = "The collator discards the samples' 'labels' and copies 'input_ids': it trains "
        done = "Use one that keeps them, such as DataCollatorForSeq2Seq, or drop the field."
        if len(set(wanted) - set(tokens)) > 1:  # Shifted labels have one token more.
            seen += "the input, and never the other text that the labels hold."
            done = "Put prompt and answer together in 'input_ids'." if info.causal else done
        elif len(wanted) < len(made) - 1:
            seen += f"{len(made):,} tokens of a sample that asks for {len(wanted):,}, "
            seen += "prompt included."
        else:
            continue
        return problems.warning("labels are discarded", seen, done)
    return None


def _keeps_lengths(collate_fn: object) -> bool:
    """Whether the collator is one of torch's or transformers', which never truncate."""
    modules = (str(getattr(layer, "__module__", "")) for layer in nested_collators(collate_fn))
    return all(module.startswith(_KEEP_LENGTHS) for module in modules)


def _too_long_in(data: Any, model: Expected) -> Finding | None:
    """Find a stored sample that the model cannot take, so that the run need not get that far."""
    if model.positions is None:
        return None
    for index, length in enumerate(itertools.islice(_lengths(data), _READ_AHEAD)):
        if (length or 0) > model.positions:
            sample = Sample(data[index])
            mask = sample.beside_ids(MASK)
            length = length if mask is None else int(mask.count_nonzero())
            if length > model.positions and POSITIONS not in sample.fields:
                return problems.too_long(f"Sample {index:,} of the training data", length, model)
    return None


def _lengths(data: Any) -> Iterator[Any]:
    if not is_table(data):
        for index in range(len(data)):
            ids: Any = data[index].get(IDS) if isinstance(data[index], Mapping) else None
            yield len(ids) if is_sequence(ids) else 0
    elif IDS in data.column_names:
        for table in data.with_format("arrow", columns=[IDS]).iter(1024):
            for chunk in table[IDS].chunks:
                yield from chunk.value_lengths().tolist() if hasattr(chunk, "values") else ()
