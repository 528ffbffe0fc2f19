"""Recognises ``F.linear`` in its other spellings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}

_MATMULS = {torch.matmul, Tensor.matmul, Tensor.__matmul__}
_MATRIX_MATMULS = {torch.mm, Tensor.mm}
_EINSUM = re.compile(r"([\w.]+)(\w),(?:(\w)\2->\1\3|\2(\w)->\1\4)")


class Projection(NamedTuple):
    """The arguments of ``F.linear``: ``[..., H]``, ``[V, H]`` and ``[V]``."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None


def as_projection(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Projection | None:
    """Return the call of ``F.linear`` that equals this call of a torch function, if any."""
    if func is F.linear:
        found = Projection(*args, **kwargs)
        return found if _are_factors(found.input, found.weight) else None
    if func is torch.einsum and len(args) == 3 and isinstance(args[0], str):
        return _from_einsum(*args)
    if kwargs or len(args) != 2 or not _are_factors(*args):
        return None
    is_matmul = func in _MATMULS or (func in _MATRIX_MATMULS and args[0].dim() == 2)
    return Projection(args[0], args[1].T) if is_matmul else None


def _from_einsum(equation: str, hidden: Tensor, weight: Tensor) -> Projection | None:
    match = _EINSUM.fullmatch(equation.replace(" ", ""))
    if match is None or not _are_factors(hidden, weight):
        return None
    letters = match[1].replace("...", "") + match[2] + (match[3] or match[4])
    has_all_axes = "..." in match[1] or len(letters) == hidden.dim() + 1
    if len(set(letters)) != len(letters) or not has_all_axes:
        return None
    return Projection(hidden, weight if match[3] else weight.T)


def _are_factors(hidden: object, weight: object) -> bool:
    return isinstance(hidden, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2
