"""Reads from autograd's graph whether a loss is nothing but a multiple of one cross-entropy.

It follows the gradient from the loss through linear operations with one differentiable input, by
calling those nodes itself. That runs no hook and frees nothing.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MARK = "cross-entropy"
_NLL = re.compile(r"NllLoss(2D)?Backward0")
_SAME = re.compile(r"(ToCopy|Clone|Alias)Backward0")
_LINEAR = re.compile(
    r"(Add|Sub|Mul|Div|Neg|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice"
    r"|Index|MaskedSelect|MaskedFill|Where)Backward\d"
)
# Each output of these is the input in the same place.
_RELAYS = ("_DDPSinkBackward", "BackwardHookFunctionBackward")
_TOTALS = ("SumBackward0", "MeanBackward0")
_MOST_NODES = 32
_SHOWS_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")

_Edge = tuple[Any, int]


@dataclass(frozen=True)
class CrossEntropyInfo:
    """A loss whose gradient is ``scale`` times that of a cross-entropy summed over its targets.

    Attributes:
        targets: How many there are, or with class weights, the sum of their weights.
        scale: NaN if the targets do not all have the same.
        classes: How many each target is one of.
    """

    targets: Tensor
    scale: Tensor
    classes: int


def mark_cross_entropy(
    result: Tensor,
    labels: Tensor,
    keep: Tensor,
    classes: int,
    class_weights: Tensor | None,
    factor: Tensor | None,
) -> None:
    """Note that ``result`` holds the rows of a cross-entropy, or their sum times ``factor``."""
    node: Any = result.grad_fn
    if node is not None:
        if factor is None and result.dim() == 0:
            factor = torch.ones((), device=result.device)
        node.metadata[_MARK] = _sizes(labels, keep, class_weights), factor, classes


def cross_entropy_info(loss: object) -> CrossEntropyInfo | None:
    """Return None for any other loss, and where the graph does not show, as after compiling."""
    if type(loss) is not Tensor or loss.grad_fn is None or loss.numel() != 1:
        return None
    if not _SHOWS_HOOKS and _saved_tensors_hooks_are_on():
        return None
    upstream = torch.ones(loss.shape, dtype=torch.float32, device=loss.device)
    try:
        with torch.no_grad():
            return _origin((loss.grad_fn, loss.output_nr), upstream)
    except RuntimeError:  # Rows were broadcast, or the graph is spent. Backward has the last word.
        return None


def _origin(edge: _Edge, upstream: Tensor) -> CrossEntropyInfo | None:
    node, upstream = _follow(edge, upstream)
    if _MARK in node.metadata:
        return _of_rows(upstream, *node.metadata[_MARK])
    if _is_offloaded(node):
        return None
    if _NLL.fullmatch(node.name()):
        return _of_nll(node, upstream)
    if node.name() == "AddBackward0" and node._saved_alpha == 1:
        return _of_smoothed(node, upstream)
    return None


def _follow(edge: _Edge, upstream: Tensor, end: Any = None) -> tuple[Any, Tensor]:
    """Return the first node that is not linear in one input, or leads to ``end``."""
    node, output = edge
    for _ in range(_MOST_NODES):
        name, edges = node.name(), node.next_functions
        live = [i for i, (following, _) in enumerate(edges) if following is not None]
        if name in _RELAYS and (
            output == 0 or len(edges) == len(getattr(node, "_input_metadata", ()))
        ):
            way = output
        elif len(live) != 1 or edges[live[0]][0] is end:
            break
        elif _SAME.fullmatch(name):
            way = live[0]
        elif _LINEAR.fullmatch(name) and not _is_offloaded(node):
            way = live[0]
            if (way and name.startswith("Div")) or _averages_each_sample(node, upstream):
                break
            # A scalar that was broadcast gets the sum of its copies' gradients.
            gradients = node(upstream.sum() if name in _TOTALS else upstream)
            upstream = (gradients if isinstance(gradients, Tensor) else gradients[way]).float()
        else:
            break
        if edges[way][0] is None:
            break
        node, output = edges[way]
    return node, upstream


def _averages_each_sample(node: Any, upstream: Tensor) -> bool:
    """With one sample in a microbatch, a mean of samples' means differs only in its shapes."""
    if node.name().startswith("Div"):
        return isinstance(node._saved_other, Tensor) and node._saved_other.dim() > 0
    return bool(node.name() == "MeanBackward1" and upstream.dim())


def _of_nll(node: Any, upstream: Tensor) -> CrossEntropyInfo:
    labels, class_weights = node._saved_target, node._saved_weight
    # torch gives a negative ignore_index back as an unsigned number.
    keep = labels != (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    sizes = _sizes(labels, keep, class_weights)
    total = sizes.sum(dtype=torch.float32)
    factors = (None, 1 / total, torch.ones_like(total))  # For none, mean and sum.
    return _of_rows(upstream, sizes, factors[node._saved_reduction], _classes(node))


def _classes(nll: Any) -> int:
    source, output = nll.next_functions[0]
    described = getattr(source, "_input_metadata", None)  # torch 2.3 has none.
    log_probs = nll._saved_self if described is None else described[output]
    return int(log_probs.shape[:2][-1])


def _sizes(labels: Tensor, keep: Tensor, class_weights: Tensor | None) -> Tensor:
    """Return what each row adds to the count of targets."""
    return keep if class_weights is None else class_weights[labels.long() * keep] * keep


def _of_rows(
    upstream: Tensor, sizes: Tensor, factor: Tensor | None, classes: int
) -> CrossEntropyInfo:
    """``factor`` is None if ``upstream`` is the gradient of the rows, not of their sum."""
    upstream = upstream.to(sizes.device)
    if factor is not None or not sizes.numel():
        scale = upstream.sum() * (1 if factor is None else factor)
        return CrossEntropyInfo(sizes.sum(dtype=torch.float32), scale, classes)
    upstream = upstream.reshape(sizes.shape)
    counts = (sizes != 0) & (upstream != 0)
    top = torch.where(counts, upstream, -torch.inf).max()
    is_even = ((upstream == top) | ~counts).all()
    scale = torch.where(is_even, top, torch.nan)
    return CrossEntropyInfo((sizes * counts).sum(dtype=torch.float32), scale, classes)


def _of_smoothed(total: Any, upstream: Tensor) -> CrossEntropyInfo | None:
    """With label smoothing, torch adds a mean of the rows of the same log-probabilities."""
    if any(node is None for node, _ in total.next_functions):
        return None
    nll, of_nll = _follow(total.next_functions[0], upstream)
    if not _NLL.fullmatch(nll.name()) or _is_offloaded(nll) or nll._saved_weight is not None:
        return None
    log_probs = nll.next_functions[0][0]
    if log_probs.name() == "ViewBackward0":
        log_probs = log_probs.next_functions[0][0]
    row_sums, of_rows = _follow(total.next_functions[1], upstream, end=log_probs)
    if row_sums.name() != "SumBackward1" or row_sums.next_functions[0][0] is not log_probs:
        return None
    first = _of_nll(nll, of_nll)
    second = _of_rows(-of_rows, of_rows != 0, None, first.classes)
    scale = first.scale + row_sums._saved_self_sym_sizes[1] * second.scale
    scale = torch.where(first.targets == second.targets, scale, torch.nan)
    return CrossEntropyInfo(first.targets, scale, first.classes)


def _is_offloaded(node: Any) -> bool:
    """Whether a hook holds the node's tensors. Some can be unpacked only once."""
    kind: type = type(node)
    held = (getattr(node, name) for name in _saved_names(kind))
    return any(
        getattr(one, "unpack_hook", None) is not None
        for saved in held
        for one in (saved if isinstance(saved, tuple) else [saved])
    )


def may_be_offloaded(saved: Any) -> bool:
    """Whether a hook holds a ``SavedTensor``. Older torch shows only whether any hooks are on."""
    return saved.unpack_hook is not None if _SHOWS_HOOKS else _saved_tensors_hooks_are_on()


def _saved_tensors_hooks_are_on() -> bool:
    """Whether hooks take the tensors that are saved now, and so may have taken the loss's."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
