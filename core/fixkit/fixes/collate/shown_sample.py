"""Decodes one sample of a loader's first batch for the report, and marks its trained tokens."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from fixkit.common.collators import SplitBatch
from fixkit.faults import safety_net
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK
from fixkit.fixes.collate.labels.shift import label_shift
from fixkit.fixes.collate.model_info import ModelInfo, nested_collators, text_tokenizer
from fixkit.fixes.collate.samples import as_tensor, is_integer
from fixkit.report.finding import OTHER_SAMPLE_TOPIC, SAMPLE_TOPIC, Finding, Notify

SETTING = "collate.show_sample"

_ENDS = 32
"""The tokens that are shown at each end of a long span."""
_MOST_SPANS = 10
_CONTEXT = 4
_UNMARKED = "The batch has no labels for these tokens, so none is marked."


class ShownSample:
    """Reports a sample of the first batch that it is given. A pickle of it holds no tokenizer."""

    def __init__(self, tokenizer: Any, info: ModelInfo, notify: Notify, *, training: bool) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._notify = notify
        self._topic = SAMPLE_TOPIC if training else OTHER_SAMPLE_TOPIC

    def __call__(self, batch: Any, collate_fn: object) -> None:
        """Report the sample, if the batch has token ids and a tokenizer is at hand."""
        with safety_net(self._notify, "collate", "the decoded sample"):
            own = (getattr(layer, "tokenizer", None) for layer in nested_collators(collate_fn))
            tokenizers = map(text_tokenizer, (*own, self._tokenizer))
            tokenizer = next((t for t in tokenizers if hasattr(t, "convert_ids_to_tokens")), None)
            batch = batch.parts[0] if isinstance(batch, SplitBatch) else batch
            if tokenizer is None or not isinstance(batch, Mapping):
                return
            if text := marked_sample(batch, tokenizer, self._info):
                self._notify(Finding("collate", "not_needed", text, "", SETTING, self._topic))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokenizer": None}


def marked_sample(batch: Mapping[str, Any], tokenizer: Any, info: ModelInfo) -> str:
    """Return the batch's first sample as text, without padding, with « » around trained tokens."""
    ids, labels, mask = (_first_row(batch.get(key)) for key in (IDS, LABELS, MASK))
    if ids is None:
        return ""
    real = (mask if mask is not None and mask.shape == ids.shape else torch.ones_like(ids)) != 0
    if labels is not None and info.encoder_decoder:
        target = _span(tokenizer, labels[labels != IGNORE].tolist())
        return f"{_span(tokenizer, ids[real].tolist())}\n«{target}»"
    if labels is None or labels.shape != ids.shape:
        return f"{_span(tokenizer, ids[real].tolist())}\n{_UNMARKED}"
    trained, shift = labels != IGNORE, label_shift(ids, labels, real)
    if shift == 1:
        trained = trained.roll(1)
    if shift is not None and not (info.masked_lm or info.encoder_only):
        trained[0] = False  # Nothing predicts the first token.
    return _marked(tokenizer, ids[real].tolist(), trained[real].tolist())


def _first_row(value: Any) -> torch.Tensor | None:
    tensor = as_tensor(value)
    if tensor is None or tensor.ndim != 2 or not tensor.numel():
        return None
    return tensor[0] if is_integer(tensor) or tensor.dtype == torch.bool else None


def _marked(tokenizer: Any, ids: list[int], trained: list[bool]) -> str:
    spans, start = [], 0
    for is_trained, flags in itertools.islice(itertools.groupby(trained), _MOST_SPANS):
        end = start + len(list(flags))
        text = _span(tokenizer, ids, start, end)
        spans.append(f"«{text}»" if is_trained else text)
        start = end
    return "".join(spans) + (_left_out(len(ids) - start) if start < len(ids) else "")


def _span(tokenizer: Any, ids: list[int], start: int = 0, end: int | None = None) -> str:
    end = len(ids) if end is None else end
    if end - start <= 3 * _ENDS:
        return _decoded(tokenizer, ids, start, end)
    first = _decoded(tokenizer, ids, start, start + _ENDS)
    last = _decoded(tokenizer, ids, end - _ENDS, end)
    return f"{first}{_left_out(end - start - 2 * _ENDS)}{last}"


def _left_out(count: int) -> str:
    return f" [... {count:,} more ...] "


def _decoded(tokenizer: Any, ids: list[int], start: int, end: int) -> str:
    """Decode after the tokens before, since a tokenizer may strip the space that starts a text."""
    before = ids[max(start - _CONTEXT, 0) : start]
    context, text = _decode(tokenizer, before), _decode(tokenizer, before + ids[start:end])
    return text[len(context.rstrip("\ufffd")) :]  # A character's bytes may lie on both sides.


def _decode(tokenizer: Any, ids: list[int]) -> str:
    """Decode, with its number for an id that the tokenizer lacks, such as an image's."""
    size = len(tokenizer)
    return "".join(
        tokenizer.decode(list(group), clean_up_tokenization_spaces=False)
        if known
        else "".join(f"<id {token}>" for token in group)
        for known, group in itertools.groupby(ids, lambda token: 0 <= token < size)
    )
