"""The loss functions of ``torch.nn.functional``, run in chunks on deferred logits.

Each takes the arguments of the function that it stands for, and returns ``NotImplemented`` for a
use that it cannot chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fixkit.common.host_sync import to_device, to_host
from fixkit.common.loss_graph import mark_as_copy, mark_cross_entropy
from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp, mean_factor
from fixkit.fixes.loss.chunked.loop import positions_where
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.deferred import patterns
from fixkit.fixes.loss.deferred.evaluate import LogitsMatrix
from fixkit.fixes.loss.deferred.reductions import REDUCTIONS
from fixkit.fixes.loss.torch_utils import at_least_fp32, has_dense_data
from fixkit.fixes.loss.validate import label_mask

_REDUCTION_MODES = ("mean", "sum", "none")


def cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """``F.cross_entropy``, with class indices or with probabilities."""
    reduction = _reduction(size_average, reduce, reduction)
    if not 0 <= label_smoothing <= 1 or reduction not in _REDUCTION_MODES:
        return NotImplemented
    if not target.is_floating_point():
        options = {"label_smoothing": label_smoothing}
        return _class_index_loss(
            F.cross_entropy, input, target, weight, ignore_index, reduction, options
        )
    if target.shape != input.shape or input.dim() < 2 or weight is not None or ignore_index >= 0:
        return NotImplemented
    probes = [torch.zeros(1, 1, dtype=t.dtype, device=t.device) for t in (input, target)]
    dtype = F.cross_entropy(probes[0], probes[1]).dtype
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[1]
    terms = torch.log_softmax(input, 1, dtype=at_least_fp32(dtype)) * target
    if reduction == "none":
        return -_reduce(torch.sum, terms, 1).to(dtype)
    divisor = input.numel() // input.shape[1] if reduction == "mean" else 1
    return (-_reduce(torch.sum, terms) / divisor).to(dtype)


def nll_loss(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    """``F.nll_loss``."""
    reduction = _reduction(size_average, reduce, reduction)
    if reduction not in _REDUCTION_MODES:
        return NotImplemented
    return _class_index_loss(F.nll_loss, input, target, weight, ignore_index, reduction, {})


def _class_index_loss(
    loss: Callable[..., Tensor],
    input: Any,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    options: dict[str, float],
) -> Any:
    matrix = LogitsMatrix.of(input)
    if matrix is None or matrix.axis != 1 or not has_dense_data(target):
        return NotImplemented
    if (target.dtype, target.shape, target.device) != (torch.int64, matrix.leading, input.device):
        return NotImplemented
    if weight is not None and (weight.shape != (matrix.width,) or weight.requires_grad):
        return NotImplemented
    one_weight = None if weight is None else weight[:1]
    dtype = loss(matrix.dtype_probe(), target.new_zeros(1), one_weight, **options).dtype
    sum_dtype = at_least_fp32(dtype)
    weights = None if weight is None else weight.to(sum_dtype, copy=True)
    labels = target.reshape(-1).clone()
    host_labels, host_weights = to_host(labels, weights)  # The loss's only sync.
    keep = label_mask(host_labels, matrix.width, ignore_index)

    def per_token(values: Tensor, positions: Positions) -> Sequence[Tensor]:
        losses = loss(
            values.to(sum_dtype),
            labels[positions],
            weights,
            ignore_index=ignore_index,
            reduction="none",
            **options,
        )
        return (losses,)

    match = patterns.match_scaled_logits if loss is F.cross_entropy else patterns.match_log_softmax
    fused = None
    if (scaled := match(matrix.resolved)) is not None:
        smoothing = options.get("label_smoothing", 0.0)
        fused = [scaled.head], CrossEntropyOp(labels, scaled.transform, smoothing, 0.0, weights)
    factor = mean_factor(host_labels, keep, host_weights, dtype) if reduction == "mean" else None
    (result,) = matrix.run(
        per_token,
        fused=fused,
        kept=positions_where(keep, labels.device),
        reduce=reduction != "none",
        factor=None if factor is None else to_device(factor, labels.device),
    )
    mark_cross_entropy(result, host_labels, keep, matrix.width, host_weights, factor)
    if reduction == "none":
        return result.view(target.shape).to(dtype, copy=True)
    if factor is not None:  # With no label token, torch gives a NaN loss and zero gradients.
        result = result + (0.0 if factor else torch.nan)
        mark_as_copy(result)
    return result.to(dtype)


def kl_div(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Any:
    """``F.kl_div``. Its terms are recorded like any other arithmetic; only the sum is here."""
    reduction = _reduction(size_average, reduce, reduction)
    if reduction not in ("sum", "mean", "batchmean") or input.dim() == 0:
        return NotImplemented
    terms = F.kl_div(input, target, reduction="none", log_target=log_target)
    divisor = {"sum": 1, "mean": terms.numel(), "batchmean": input.shape[0]}[reduction]
    total = REDUCTIONS[torch.sum](terms, dtype=at_least_fp32(terms.dtype))
    if total is NotImplemented:  # One sum in fp32 would copy all the terms.
        return terms.mean() if reduction == "mean" else terms.sum() / divisor
    return (total / divisor).to(terms.dtype)


def mse_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Any:
    """``F.mse_loss``, which some distillation applies to the logits themselves."""
    reduction = _reduction(size_average, reduce, reduction)
    if weight is not None or input.shape != target.shape or reduction not in _REDUCTION_MODES:
        return NotImplemented
    if not (input.is_floating_point() and target.is_floating_point()):
        return NotImplemented
    probes = [torch.zeros(1, dtype=t.dtype, device=t.device) for t in (input, target)]
    dtype = F.mse_loss(probes[0], probes[1]).dtype
    terms = (input.to(at_least_fp32(dtype)) - target).square()
    return (terms if reduction == "none" else _reduce(getattr(torch, reduction), terms)).to(dtype)


def _reduce(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = REDUCTIONS[op](*args, **kwargs)
    return op(*args, **kwargs) if result is NotImplemented else result


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return str(torch.nn._reduction.legacy_get_string(size_average, reduce))


LOSSES: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: cross_entropy,
    F.nll_loss: nll_loss,
    F.kl_div: kl_div,
    F.mse_loss: mse_loss,
}
