"""The tensor functions that remove the vocabulary axis, run in chunks.

Each takes the arguments of the torch function that it stands for, and returns ``NotImplemented``
for a use that it cannot chunk.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp
from fixkit.fixes.loss.chunked.loop import positions_where
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.deferred import patterns
from fixkit.fixes.loss.deferred.evaluate import FusedLoss, LogitsMatrix
from fixkit.fixes.loss.deferred.expression import Concatenate
from fixkit.fixes.loss.deferred.placeholder import Placeholder
from fixkit.fixes.loss.torch_utils import at_least_fp32, has_dense_data

Dims = int | Sequence[int] | None

_MAX_STACK = 8  # Each entry has a chunk of logits in memory.


def sum_or_mean(
    op: Any, input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """``sum`` and ``mean`` over any axes that include the vocabulary, or across a ``stack``."""
    if dtype is None and _is_stack_axis(input, dim):
        return _fold(op, input, dim, keepdim)
    matrix = LogitsMatrix.of(input)
    if matrix is None or (axes := _axes(matrix, dim)) is None:
        return NotImplemented
    result_dtype = op(matrix.dtype_probe(), dtype=dtype).dtype
    sum_dtype = at_least_fp32(result_dtype) if result_dtype.is_floating_point else torch.int64
    reduce = len(axes) == input.dim()

    def add_up(values: Tensor, positions: Positions) -> Sequence[Tensor]:
        return ((values if dtype is None else values.to(dtype)).sum(1, dtype=sum_dtype),)

    if (terms := patterns.match_kl_div(matrix.resolved)) is not None and sum_dtype != torch.int64:
        result = _sum_kl_div(matrix, terms, add_up, reduce=reduce)
    else:
        (result,) = matrix.run(add_up, reduce=reduce, differentiable=sum_dtype != torch.int64)
    if not reduce:
        result = matrix.restore(result.unsqueeze(1)).sum(axes, keepdim)
    elif keepdim:
        result = result.view([1] * input.dim())
    if op is torch.mean:
        result = result / (input.numel() // result.numel())
    return _not_a_view(result.to(result_dtype))


def _sum_kl_div(
    matrix: LogitsMatrix, terms: patterns.KLDivTerms, add_up: Any, *, reduce: bool
) -> Tensor:
    fused = (terms.heads, terms.chunk_op)
    if terms.weights is None:
        return matrix.run(add_up, fused=fused, reduce=reduce)[0]
    # The fused op leaves the weights out, so the function that it replaces must too.
    weights = terms.weights.to(at_least_fp32(terms.heads[0].linear.dtype))
    kept = positions_where(weights != 0)

    def unweighted(values: Tensor, positions: Positions) -> Sequence[Tensor]:
        return (add_up(values, positions)[0] / weights[positions],)

    if reduce:
        return matrix.run(unweighted, fused=fused, kept=kept, reduce=True, factor=weights)[0]
    return matrix.run(unweighted, fused=fused, kept=kept)[0] * weights


def associative(op: Any, input: Any, dim: Dims = None, keepdim: bool = False) -> Any:
    """Reductions that can be finished on per-token results, such as ``logsumexp`` and ``any``."""
    if op is torch.logsumexp and _is_stack_axis(input, dim):
        return _fold(op, input, dim, keepdim)
    matrix = LogitsMatrix.of(input)
    if matrix is None or (axes := _axes(matrix, dim)) is None:
        return NotImplemented
    differentiable = op not in (torch.any, torch.all)
    if len(axes) > 1 and op in (torch.amax, torch.amin) and matrix.recorded.requires_grad:
        return NotImplemented  # Ties would split the gradient by tokens instead of by entries.
    if op in (torch.amax, torch.amin):
        matrix.make_repeatable()
    dtype = op(matrix.dtype_probe(), 1).dtype

    def reduce(values: Tensor, positions: Positions) -> Sequence[Tensor]:
        # In bf16 a logsumexp is off by up to 0.03, and code such as ``Categorical`` subtracts it
        # from every logit. Rounding it in another way than torch moves a small KL by percents.
        return (op(values if len(axes) == 1 else _widened(values), 1, keepdim=True),)

    (per_token,) = matrix.run(reduce, differentiable=differentiable)
    result = matrix.restore(per_token)
    for axis in axes:
        if axis != matrix.axis:
            result = op(result, axis, keepdim=True)
    return _not_a_view((result if keepdim else result.squeeze(axes)).to(dtype))


def _is_stack_axis(input: Any, dim: Dims) -> bool:
    """Whether ``dim`` is a short axis of concatenated logits, such as that of an ensemble."""
    if not isinstance(input, Placeholder) or not input.is_floating_point():
        return False
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        return False
    if (
        input.vocabulary_axis() in (None, dim % input.dim())
        or not 1 < input.shape[dim] <= _MAX_STACK
    ):
        return False
    node = input.expression()
    return node is not None and any(isinstance(part, Concatenate) for part in node.walk())


def _fold(op: Any, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """Reduce across the axis with element-wise operations, which are recorded."""
    dtype = op(torch.zeros(1, dtype=input.dtype, device=input.device), 0).dtype  # Autocast's.
    input = input.to(dtype)
    pairwise: Any = torch.logaddexp if op is torch.logsumexp else torch.add
    # Torch rounds a sum once. Two terms need no wider dtype for that.
    result = functools.reduce(
        pairwise, (input if input.shape[dim] == 2 else _widened(input)).unbind(dim)
    )
    result = (result / input.shape[dim] if op is torch.mean else result).to(dtype)
    return result.unsqueeze(dim) if keepdim else result


def extreme(op: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """``max``, ``min``, ``argmax`` and ``argmin``."""
    if dim is None and op in (torch.max, torch.min):
        return associative(torch.amax if op is torch.max else torch.amin, input)
    matrix = LogitsMatrix.of(input)
    if matrix is None or not matrix.is_axis(dim):
        return NotImplemented
    return _select_per_token(matrix, lambda values: op(values, 1, keepdim=True), keepdim=keepdim)


def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """``topk`` along the vocabulary."""
    matrix = LogitsMatrix.of(input)
    if matrix is None or not matrix.is_axis(dim) or matrix.is_too_wide(k):
        return NotImplemented
    return _select_per_token(matrix, lambda v: torch.topk(v, k, 1, largest, sorted), keepdim=True)


def _select_per_token(matrix: LogitsMatrix, pick: Callable[[Tensor], Any], *, keepdim: bool) -> Any:
    """Run a function that returns indices, or a named pair of values and indices."""
    probe = pick(matrix.dtype_probe().expand(1, matrix.width))
    pair = isinstance(probe, tuple)
    if pair:
        matrix.make_repeatable()
    results = matrix.run(
        lambda values, positions: tuple(pick(values)) if pair else (pick(values),),
        differentiable=pair,
    )
    shaped = [matrix.restore(result) for result in results]
    shaped = [_not_a_view(result if keepdim else result.squeeze(matrix.axis)) for result in shaped]
    return type(probe)(shaped) if pair else shaped[0]


def gather(input: Any, dim: int, index: Any) -> Any:
    """``gather`` along the vocabulary."""
    matrix = LogitsMatrix.of(input)
    if matrix is None or not matrix.is_axis(dim) or not _is_index(index, input):
        return NotImplemented
    if index.dim() != input.dim() or index.numel() == 0 or matrix.is_too_wide(index.shape[dim]):
        return NotImplemented
    columns = index.movedim(matrix.axis, -1)
    if columns.shape[:-1] != matrix.leading:  # A smaller index reads the first tokens only.
        if any(have < need for have, need in zip(matrix.leading, columns.shape, strict=False)):
            return NotImplemented
        corner = [slice(None if d == matrix.axis else n) for d, n in enumerate(index.shape)]
        return _gather_from_part(input[tuple(corner)], dim, index)
    columns = columns.reshape(-1, columns.shape[-1]).to(torch.int64, copy=True)
    if not columns.is_cpu:  # To look would be a host sync. torch's kernel checks the range.
        matrix.dtype_probe().expand(len(columns), matrix.width).gather(1, columns)
    elif ((columns < 0) | (columns >= matrix.width)).any():
        return NotImplemented

    # The fused op rounds in its own way, and evaluation may rank a label by comparing with it.
    may_fuse = columns.shape[1] == 1 and matrix.recorded.requires_grad
    scaled = patterns.match_log_softmax(matrix.resolved) if may_fuse else None
    if scaled is None:
        matrix.make_repeatable()
        (per_token,) = matrix.run(lambda values, positions: (values.gather(1, columns[positions]),))
    else:
        fused: FusedLoss = ([scaled.head], CrossEntropyOp(columns[:, 0], scaled.transform))
        (losses,) = matrix.run(
            lambda v, positions: (-v.gather(1, columns[positions])[:, 0],), fused=fused
        )
        per_token = -losses.unsqueeze(1).to(input.dtype)
    return _not_a_view(matrix.restore(per_token))


def take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Any:
    """``take_along_dim``, where it is a plain ``gather``."""
    matrix = LogitsMatrix.of(input)
    if matrix is None or dim is None or not _is_index(indices, input):
        return NotImplemented
    if (
        indices.dim() != input.dim()
        or indices.movedim(matrix.axis, -1).shape[:-1] != matrix.leading
    ):
        return NotImplemented
    return gather(input, dim, indices)


def pick_entries(input: Any, index: Any) -> Any:
    """``logits[positions, labels]``, and ``logits[..., ids]`` for a few ids."""
    if not isinstance(index, tuple) or len(index) < 2:
        return NotImplemented
    *leading, last = index
    if not isinstance(last, int | list) and not _is_index(last, input):
        return NotImplemented
    whole = all(
        part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in leading
    )
    if whole and isinstance(last, int):
        return NotImplemented  # A view, which a later write must reach.
    if not whole and not all(_is_index(part, input) for part in index):
        return NotImplemented
    reaches_last_axis = len(index) == input.dim() or (
        whole and len(index) == 2 and leading[0] is ...
    )
    matrix = LogitsMatrix.of(input) if reaches_last_axis else None
    if matrix is None or not matrix.is_axis(-1):
        return NotImplemented
    if whole:
        columns = torch.as_tensor(last, device=input.device)
        if columns.dim() != 1 or columns.dtype != torch.int64:
            return NotImplemented
        return gather(input, -1, _non_negative(columns, matrix.width).expand(*matrix.leading, -1))
    *leading, last = torch.broadcast_tensors(*(part.to(input.device) for part in index))
    columns = _non_negative(last, matrix.width).unsqueeze(-1)
    picked = _gather_from_part(input[tuple(leading)], -1, columns)
    return picked if picked is NotImplemented else _not_a_view(picked.squeeze(-1))


def _gather_from_part(part: Tensor, dim: int, index: Tensor) -> Any:
    """A few tokens of deferred logits may be an ordinary tensor."""
    is_in_range = has_dense_data(part) and bool(((index >= 0) & (index < part.shape[dim])).all())
    return part.gather(dim, index) if is_in_range else gather(part, dim, index)


def _non_negative(index: Tensor, width: int) -> Tensor:
    return torch.where(index < 0, index + width, index)


def _is_index(index: Any, input: Tensor) -> bool:
    return (
        isinstance(index, Tensor)
        and has_dense_data(index)
        and index.dtype == torch.int64
        and index.device.type in (input.device.type, "cpu")
    )


def _axes(matrix: LogitsMatrix, dim: Dims) -> list[int] | None:
    """Return the reduced axes, if they are valid and the vocabulary is one of them."""
    rank = matrix.tensor.dim()
    dims = list(dim or range(rank)) if dim is None or isinstance(dim, Sequence) else [dim]
    if not all(isinstance(d, int) and -rank <= d < rank for d in dims):
        return None
    axes = [d % rank for d in dims]
    return axes if matrix.axis in axes and len(set(axes)) == len(axes) else None


def _widened(values: Tensor) -> Tensor:
    return values.to(at_least_fp32(values.dtype)) if values.is_floating_point() else values


def _not_a_view(result: Tensor) -> Tensor:
    """Return a tensor that is no view, as torch's own reductions do."""
    return result.clone() if result._is_view() else result


def _table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {Tensor.__getitem__: pick_entries}
    families: dict[Callable[..., Any], str] = {
        sum_or_mean: "sum mean",
        associative: "logsumexp amax amin any all",
        extreme: "max min argmax argmin",
    }
    for handler, names in families.items():
        for name in names.split():
            op = getattr(torch, name)
            table[op] = table[getattr(Tensor, name)] = functools.partial(handler, op)
    for single in (topk, gather, take_along_dim):
        table[getattr(torch, single.__name__)] = table[getattr(Tensor, single.__name__)] = single
    return table


REDUCTIONS = _table()
