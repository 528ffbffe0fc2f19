"""Small helpers around torch's dtypes, autocast, version counters and compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fixkit.common.tensors import is_dense

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of ``dtype`` values are taken."""
    return torch.promote_types(dtype, torch.float32)


def has_dense_data(tensor: Tensor) -> bool:
    """Whether ``tensor`` is an ordinary one with values: not meta, sharded, quantised or fake."""
    return is_dense(tensor) and not tensor.is_meta


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place writes that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, NaN included."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(bits), second.view(bits))


def move_all(tree: Any, source: torch.device, target: torch.device) -> Any:
    """Return ``tree`` with each of its tensors that is on ``source`` moved to ``target``."""
    return tree_map_only(Tensor, lambda t: t.to(target) if t.device == source else t, tree)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which operations on ``device`` keep the dtypes that they are given."""
    try:
        return torch.autocast(device.type, enabled=False)
    except RuntimeError:  # This kind of device has no autocast to turn off.
        return contextlib.nullcontext()


def uncompiled(function: FunctionT) -> FunctionT:
    """Keep ``torch.compile`` out of a function whose shapes depend on the data."""
    return cast(FunctionT, torch.compiler.disable(function))
