"""Reads from autograd's graph whether a loss is nothing but a multiple of one cross-entropy.

It backpropagates from the loss through linear operations with one differentiable input, by calling
their autograd nodes directly. That runs no hook and frees nothing.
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
_COPIES = re.compile(r"(ToCopy|Clone|Alias)Backward0")
_LINEAR = re.compile(
    r"(Add|Sub|Mul|Div|Neg|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice"
    r"|Index|MaskedSelect|MaskedFill|Where)Backward\d"
)
# These pass each input through, as the output with the same index.
_PASS_THROUGH = ("_DDPSinkBackward", "BackwardHookFunctionBackward")
_FULL_REDUCTIONS = ("SumBackward0", "MeanBackward0")
_MAX_NODES = 32
_HAS_UNPACK_HOOK = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")

_Edge = tuple[Any, int]


@dataclass(frozen=True)
class CrossEntropyInfo:
    """A loss whose gradient is ``scale`` times that of a cross-entropy summed over label tokens.

    Attributes:
        targets: The number of label tokens or, with class weights, the sum of their weights.
        scale: NaN if it is not the same for all label tokens.
        classes: The number of classes, such as the vocabulary's size.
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
    """Mark ``result`` as a cross-entropy: per token, or summed and multiplied by ``factor``."""
    node: Any = result.grad_fn
    if node is not None:
        if factor is None and result.dim() == 0:
            factor = torch.ones((), device=result.device)
        node.metadata[_MARK] = _token_counts(labels, keep, class_weights), factor, classes


def cross_entropy_info(loss: object) -> CrossEntropyInfo | None:
    """Describe ``loss``. None for any other loss, or if compiling or offloading hides its graph."""
    if type(loss) is not Tensor or loss.grad_fn is None or loss.numel() != 1:
        return None
    if not _HAS_UNPACK_HOOK and _saved_tensors_hooks_are_on():
        return None
    grad_output = torch.ones(loss.shape, dtype=torch.float32, device=loss.device)
    try:
        with torch.no_grad():
            return _info_at((loss.grad_fn, loss.output_nr), grad_output)
    except RuntimeError:  # Per-token losses were broadcast, or the graph is freed already.
        return None


def _info_at(edge: _Edge, grad_output: Tensor) -> CrossEntropyInfo | None:
    node, grad_output = _follow(edge, grad_output)
    if _MARK in node.metadata:
        return _of_tokens(grad_output, *node.metadata[_MARK])
    if _is_offloaded(node):
        return None
    if _NLL.fullmatch(node.name()):
        return _of_nll(node, grad_output)
    if node.name() == "AddBackward0" and node._saved_alpha == 1:
        return _of_smoothed(node, grad_output)
    return None


def _follow(edge: _Edge, grad_output: Tensor, end: Any = None) -> tuple[Any, Tensor]:
    """Return the first node that is not linear in one input, or leads to ``end``."""
    node, output = edge
    for _ in range(_MAX_NODES):
        name, edges = node.name(), node.next_functions
        with_grad = [i for i, (following, _) in enumerate(edges) if following is not None]
        if name in _PASS_THROUGH and (
            output == 0 or len(edges) == len(getattr(node, "_input_metadata", ()))
        ):
            edge_index = output
        elif len(with_grad) != 1 or edges[with_grad[0]][0] is end:
            break
        elif _COPIES.fullmatch(name):
            edge_index = with_grad[0]
        elif _LINEAR.fullmatch(name) and not _is_offloaded(node):
            edge_index = with_grad[0]
            if (edge_index and name.startswith("Div")) or _averages_each_sample(node, grad_output):
                break
            # A scalar that was broadcast gets the sum of its copies' gradients.
            gradients = node(grad_output.sum() if name in _FULL_REDUCTIONS else grad_output)
            grad_output = (
                gradients if isinstance(gradients, Tensor) else gradients[edge_index]
            ).float()
        else:
            break
        if edges[edge_index][0] is None:
            break
        node, output = edges[edge_index]
    return node, grad_output


def _averages_each_sample(node: Any, grad_output: Tensor) -> bool:
    """With one sample in a microbatch, a mean of samples' means differs only in its shapes."""
    if node.name().startswith("Div"):
        return isinstance(node._saved_other, Tensor) and node._saved_other.dim() > 0
    return bool(node.name() == "MeanBackward1" and grad_output.dim())


def _of_nll(node: Any, grad_output: Tensor) -> CrossEntropyInfo:
    labels, class_weights = node._saved_target, node._saved_weight
    # torch gives a negative ignore_index back as an unsigned number.
    keep = labels != (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    token_counts = _token_counts(labels, keep, class_weights)
    total = token_counts.sum(dtype=torch.float32)
    factors = (None, 1 / total, torch.ones_like(total))  # For none, mean and sum.
    return _of_tokens(grad_output, token_counts, factors[node._saved_reduction], _classes(node))


def _classes(nll: Any) -> int:
    source, output = nll.next_functions[0]
    metadata = getattr(source, "_input_metadata", None)  # torch 2.3 has none.
    log_probs = nll._saved_self if metadata is None else metadata[output]
    return int(log_probs.shape[:2][-1])


def _token_counts(labels: Tensor, keep: Tensor, class_weights: Tensor | None) -> Tensor:
    """Return what each token adds to the count of label tokens: 0, 1 or its class weight."""
    return keep if class_weights is None else class_weights[labels.long() * keep] * keep


def _of_tokens(
    grad_output: Tensor, token_counts: Tensor, factor: Tensor | None, classes: int
) -> CrossEntropyInfo:
    """``factor`` is None if ``grad_output`` belongs to the per-token losses, not to their sum."""
    grad_output = grad_output.to(token_counts.device)
    if factor is not None or not token_counts.numel():
        scale = grad_output.sum() * (1 if factor is None else factor)
        return CrossEntropyInfo(token_counts.sum(dtype=torch.float32), scale, classes)
    grad_output = grad_output.reshape(token_counts.shape)
    counted = (token_counts != 0) & (grad_output != 0)
    top = torch.where(counted, grad_output, -torch.inf).max()
    is_uniform = ((grad_output == top) | ~counted).all()
    scale = torch.where(is_uniform, top, torch.nan)
    return CrossEntropyInfo((token_counts * counted).sum(dtype=torch.float32), scale, classes)


def _of_smoothed(total: Any, grad_output: Tensor) -> CrossEntropyInfo | None:
    """Label smoothing adds a second term to the NLL: the mean of the same log-probabilities."""
    if any(node is None for node, _ in total.next_functions):
        return None
    nll, nll_grad = _follow(total.next_functions[0], grad_output)
    if not _NLL.fullmatch(nll.name()) or _is_offloaded(nll) or nll._saved_weight is not None:
        return None
    log_probs = nll.next_functions[0][0]
    if log_probs.name() == "ViewBackward0":
        log_probs = log_probs.next_functions[0][0]
    token_sums, smoothing_grad = _follow(total.next_functions[1], grad_output, end=log_probs)
    if token_sums.name() != "SumBackward1" or token_sums.next_functions[0][0] is not log_probs:
        return None
    first = _of_nll(nll, nll_grad)
    second = _of_tokens(-smoothing_grad, smoothing_grad != 0, None, first.classes)
    scale = first.scale + token_sums._saved_self_sym_sizes[1] * second.scale
    scale = torch.where(first.targets == second.targets, scale, torch.nan)
    return CrossEntropyInfo(first.targets, scale, first.classes)


def _is_offloaded(node: Any) -> bool:
    """Whether a saved-tensor hook holds the node's tensors. Some can be unpacked only once."""
    kind: type = type(node)
    held = (getattr(node, name) for name in _saved_names(kind))
    return any(
        getattr(one, "unpack_hook", None) is not None
        for saved in held
        for one in (saved if isinstance(saved, tuple) else [saved])
    )


def may_be_offloaded(saved: Any) -> bool:
    """Whether a hook holds a ``SavedTensor``. Older torch shows only whether any hooks are on."""
    return saved.unpack_hook is not None if _HAS_UNPACK_HOOK else _saved_tensors_hooks_are_on()


def _saved_tensors_hooks_are_on() -> bool:
    """Whether saved-tensor hooks are active now, and so may have packed the loss's tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
