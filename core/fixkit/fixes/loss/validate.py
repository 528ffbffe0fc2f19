"""Validates the arguments of the loss functions."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fixkit.common.host_sync import is_capturing
from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.linear import LinearInputs, matmul_dtype
from fixkit.fixes.loss.torch_utils import has_dense_data


class Tokenizer(Protocol):
    """What the loss needs of a tokenizer."""

    def get_vocab(self) -> Mapping[str, int]: ...

    def __len__(self) -> int: ...


def checked_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = ""
) -> LinearInputs:
    """Validate a linear layer's inputs. In an error, ``prefix`` goes before their names."""
    if is_capturing():
        raise FixkitError(
            "A chunked loss cannot be captured in a CUDA graph: its chunks depend on the batch's "
            "label tokens. Call it outside the graph, or compute the loss from the full logits."
        )
    for name, tensor in {"hidden": hidden, "weight": weight, "bias": bias}.items():
        if tensor is None and name == "bias":
            continue
        if not (
            isinstance(tensor, Tensor) and has_dense_data(tensor) and tensor.is_floating_point()
        ):
            seen = f"{type(tensor).__name__} {getattr(tensor, 'dtype', '')}".strip()
            raise FixkitError(
                f"{prefix}{name} must be an ordinary floating-point tensor with data, not {seen}. "
                "Gather a sharded weight, or dequantise a quantised one, first."
            )
        if tensor.device != hidden.device:
            raise FixkitError(
                f"{prefix}{name} is on {tensor.device} and {prefix}hidden on {hidden.device}. "
                "Move them to one device."
            )
    if weight.dim() != 2 or hidden.dim() < 1 or hidden.shape[-1] != weight.shape[1]:
        raise FixkitError(
            f"{prefix}hidden has shape {list(hidden.shape)} and {prefix}weight "
            f"{list(weight.shape)}. They must be [..., hidden size] and [vocabulary, hidden size], "
            "as in nn.Linear."
        )
    if bias is not None:
        check_shape(f"{prefix}bias", bias, weight.shape[:1], "one for each vocabulary entry")
    dtype = torch.promote_types(matmul_dtype(hidden), matmul_dtype(weight))
    return LinearInputs(
        hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]), weight, bias, dtype
    )


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
    """Refuse anything but a tensor of this shape."""
    if not isinstance(tensor, Tensor):
        raise FixkitError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
    if list(tensor.shape) != list(shape):
        raise FixkitError(
            f"{name} has shape {list(tensor.shape)} but must have shape {list(shape)}: {meaning}."
        )


def label_mask(labels: Tensor, width: int, ignore_index: int) -> Tensor:
    """Return which of the flat ``labels`` are not ignored. Refuse any that is no token id."""
    keep = labels != ignore_index
    wrong = keep & ((labels < 0) | (labels >= width))
    if wrong.any():
        position = int(wrong.nonzero()[0])
        raise FixkitError(
            f"Label {int(labels[position])} (token {position} of the batch) is out of range: the "
            f"head has ids 0 to {width - 1}, and {ignore_index} marks a token to ignore. Check "
            "that the tokenizer belongs to the model, and that the embeddings cover any added "
            "tokens."
        )
    return keep


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not one of ``choices``."""
    if value not in choices:
        raise FixkitError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")


def check_numbers(
    *, positive: Mapping[str, float | None], finite: Mapping[str, float | None]
) -> None:
    """Refuse options that are not plain, finite numbers. None means that one is not used."""
    for name, value in {**positive, **finite}.items():
        if value is None:
            continue
        if isinstance(value, Tensor):
            raise FixkitError(f"{name} must be a number, not a tensor: it takes no gradient here.")
        if not math.isfinite(value) or (name in positive and value <= 0):
            wanted = "a finite number" + " above zero" * (name in positive)
            raise FixkitError(f"{name} is {value}. It must be {wanted}.")


_shared_counts: dict[tuple[int, ...], int] = {}


def shared_token_count(student: Tokenizer, teacher: Tokenizer) -> int:
    """Return how many ids, from zero, two tokenizers share. Refuse them if an id differs."""
    key = (id(student), id(teacher), len(student), len(teacher))
    if key not in _shared_counts:
        ours, theirs = ({i: t for t, i in v.get_vocab().items()} for v in (student, teacher))
        count = min(max(ours), max(theirs)) + 1
        for index in range(count):
            if ours.get(index) != theirs.get(index):
                raise FixkitError(
                    f"The token maps differ: id {index} is {ours.get(index)!r} to the student and "
                    f"{theirs.get(index)!r} to the teacher. Logits can be compared only between "
                    "models that share a tokenizer."
                )
        _shared_counts[key] = count
        for tokenizer in (student, teacher):
            weakref.finalize(tokenizer, _shared_counts.pop, key, None)
    return _shared_counts[key]
