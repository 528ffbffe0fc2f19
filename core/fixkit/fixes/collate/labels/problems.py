"""The problems that one batch shows, given what its model expects. Nothing here changes a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fixkit.common.text import listed
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS
from fixkit.fixes.collate.labels.expected import Expected
from fixkit.fixes.collate.samples import as_matrix, as_tensor, is_array, is_integer
from fixkit.report.finding import Finding

SETTING = "collate.check_labels"
SHIFT_LABELS = "shift_labels"

_MOST_PADDING = 0.25
_OFF = f"If it is meant, set `{SETTING}: false`."
_COPY = "Make 'labels' a copy of 'input_ids', with -100 for each token that is not trained."


def warning(topic: str, seen: str, done: str) -> Finding:
    """Return a warning of these checks."""
    return Finding("collate", "warning", seen, done, SETTING, topic)


def missing_labels(fields: Any, model: Expected, *, discarded: bool = False) -> Finding:
    """Return the warning for a model that is trained on its own loss, and gets only ``fields``."""
    seen = f"The batch has no 'labels', so {model.name} returns no loss."
    seen += f" It has {listed(map(repr, fields))}."
    done = "Name the column with the answers 'labels'."
    if discarded:
        done = "The samples have them, and the collator discards them. Return them from it."
    elif model.task == "causal":
        done = f"{_COPY} fixkit.Collator does that for text."
    elif model.task == "masked":
        done = "Draw them with DataCollatorForLanguageModeling."
    return warning("missing labels", seen, done)


def too_long(subject: str, length: int, model: Expected) -> Finding:
    """Return the warning for a sample that the model has no positions for."""
    seen = (
        f"{subject} has {length:,} tokens, but {model.name} has only {model.positions:,} positions,"
        " and fails on anything longer."
    )
    done = f"Tokenize with truncation=True and max_length={model.positions}, or split the text."
    return warning("too long", seen, done)


def fatal_problems(batch: Mapping[str, Any], model: Expected) -> Iterator[Finding]:
    """Yield what makes the model's ``forward`` raise."""
    ids, labels, mask = _integers(batch, IDS), _integers(batch, LABELS), _mask(batch)
    if ids is not None and (found := _outside(ids, model.vocab_size, model.other_ids)) is not None:
        seen = f"'input_ids' has the id {found}, outside the vocabulary of {model.vocab_size:,}."
        done = "Use the model's own tokenizer, or call model.resize_token_embeddings for new ids."
        if found < 0:
            done = "Pad the ids with the pad id, and copy them before you mask the labels."
        yield warning("id outside the vocabulary", seen, done)
    if model.positions is not None and (length := _longest(batch, mask, model)) > model.positions:
        yield too_long("A row of a batch" if mask is None else "A sample", length, model)
    if labels is None or not model.task or batch.get(SHIFT_LABELS) is not None:
        return
    if model.task == "classes" and labels.ndim == 2 and labels.shape[1] > 1:
        return  # Their shape is at fault, and not their values.
    predicted = labels[..., 1:] if model.task == "causal" and labels.ndim else labels
    has_classes = model.task in ("tags", "classes")
    allowed = {IGNORE, *(() if has_classes else model.other_ids)}
    if (found := _outside(predicted, model.classes, allowed)) is not None:
        what = "classes" if has_classes else "vocabulary"
        seen = f"'labels' has the value {found}, outside the model's {what} of {model.classes:,}."
        done = "Use the model's own tokenizer, or call model.resize_token_embeddings for new ids."
        if has_classes:
            done = "Number the classes from 0, and give their count to the model as num_labels."
        if found < 0:
            done = "The loss ignores only -100. Use that value."
        yield warning("label outside the vocabulary", seen, done)
    is_per_token = model.task in ("causal", "masked", "tags")
    if is_per_token and ids is not None and ids.ndim == 2 and ids.numel() != labels.numel():
        seen = (
            f"'labels' {list(labels.shape)} are not aligned with 'input_ids' {list(ids.shape)}: "
            f"{model.name} needs one label for each token."
        )
        done = "Give each token a label, with -100 for those that have none and for padding."
        if model.task == "causal":
            done = f"Put prompt and answer together in 'input_ids'. {_COPY}"
        yield warning("misaligned labels", seen, done)


def silent_problems(batch: Mapping[str, Any], model: Expected, pad_id: int) -> Iterator[Finding]:
    """Yield what makes the model's own loss train the wrong thing."""
    ids, labels, mask = _integers(batch, IDS), _integers(batch, LABELS), _mask(batch)
    if labels is None or labels.ndim != 2 or batch.get(SHIFT_LABELS) is not None:
        return
    if model.task in ("", "classes") or not labels.numel():
        return
    if model.task != "seq2seq" and (ids is None or ids.shape != labels.shape):
        return
    trained = labels != IGNORE
    if model.task != "seq2seq" and mask is not None:
        trained &= mask | (not model.masks_loss)
    padding = _padding(labels, None if model.task == "seq2seq" else mask, pad_id, model)
    # The first pad token may stand for EOS.
    count, total = int((trained & padding & pad(padding[:, :-1], (1, 0))).sum()), int(trained.sum())
    if count > _MOST_PADDING * total:
        share = int((trained & padding).sum()) / total
        seen = f"{share:.0%} of a batch's labels are padding, so the loss trains the model to pad."
        done = f"Set the labels to -100 at the padding, where the attention mask is 0. {_OFF}"
        yield warning("padding is trained", seen, done)
    if model.task == "causal" and ids is not None:
        yield from _misaligned(ids, labels, trained & ~padding, mask, model)


def _padding(labels: Tensor, mask: Tensor | None, pad_id: int, model: Expected) -> Tensor:
    """Return where the labels, ``[B, S]``, are those of padding."""
    if model.task == "tags":  # A tag may have the pad token's number.
        return torch.zeros_like(labels, dtype=torch.bool) if mask is None else ~mask
    idle = (labels == pad_id) | (labels == IGNORE)
    at_an_end = idle.cummin(1).values | idle.flip(1).cummin(1).values.flip(1)
    padding = at_an_end & (labels == pad_id)
    if mask is not None and not mask.all():  # The pad id is the one that this batch has.
        padding |= ~mask & ((labels == labels.roll(1, 1)) | (labels == labels.roll(-1, 1)))
    return padding


def _misaligned(
    ids: Tensor, labels: Tensor, trained: Tensor, mask: Tensor | None, model: Expected
) -> Iterator[Finding]:
    """Compare each label with the token at its own position, which is what a causal LM predicts."""
    counts, differs = trained.sum(1), trained & (labels != ids)
    wrong = (counts > 1) & (2 * differs.sum(1) > counts)
    if 4 * wrong.sum() < len(ids) or counts[wrong].sum() < 4:
        return
    replaced = ids[differs]
    if (replaced == replaced[0]).all() and (mask is None or mask[differs].all()):
        return  # A mask token stands in for them, as in a diffusion LM.
    compared = (trained & wrong[:, None])[:, :-1]
    if (labels[:, :-1] == ids[:, 1:])[compared].float().mean() > 0.7:
        seen = (
            f"The labels are shifted twice: each is the next token already, and {model.name} shifts"
            " them again. It learns to predict the token after the next."
        )
        yield warning("labels shifted twice", seen, f"Do not shift them. {_COPY} {_OFF}")
    else:
        seen = (
            f"The labels are not aligned with the ids: {int(differs.sum()):,} of a batch's "
            f"{int(counts.sum()):,} are not the token that 'input_ids' has at their position."
        )
        done = f"Put prompt and answer together in 'input_ids', and pad both fields alike. {_COPY}"
        yield warning("misaligned labels", seen, f"{done} {_OFF}")


def _longest(batch: Mapping[str, Any], mask: Tensor | None, model: Expected) -> int:
    """Return the positions that a sample needs. Some models give none to its padding."""
    lengths = [0]
    if batch.get(POSITIONS) is None and (ids := as_matrix(batch.get(IDS))) is not None:
        lengths.append(ids.shape[1] if mask is None else int(mask.sum(1).max()))
    if model.task == "seq2seq" and (labels := as_matrix(batch.get(LABELS))) is not None:
        lengths.append(labels.shape[1])
    return max(lengths)


def _outside(values: Tensor, size: int | None, allowed: Any) -> int | None:
    """Return a value that is neither in ``range(size)`` nor ``allowed``."""
    if size is None:
        return None
    found = values[(values < 0) | (values >= size)].unique().tolist()
    return next((int(value) for value in reversed(found) if value not in allowed), None)


def _integers(batch: Mapping[str, Any], key: str) -> Tensor | None:
    tensor = as_tensor(batch[key]) if is_array(batch.get(key)) else None
    return tensor if is_integer(tensor) else None


def _mask(batch: Mapping[str, Any]) -> Tensor | None:
    mask, ids = as_matrix(batch.get(MASK)), batch.get(IDS)
    return mask != 0 if mask is not None and mask.shape == getattr(ids, "shape", None) else None
