"""Reads from autograd's graph whether a loss is nothing but a multiple of one cross-entropy.

It backpropagates from the loss through linear operations with one differentiable input, by calling
their autograd nodes directly. That runs no hook and frees nothing. Scalars stay on the host for as
long as they can, so that the mean of a chunked cross-entropy is read without a host sync.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fixkit.common.host_sync import to_device, to_host

_MARK = "cross-entropy"
_COPY = "copy"
_EQUALS = "equals"
_VOUCHED = "token mean"
_NLL = re.compile(r"NllLoss(2D)?Backward0")
_COPIES = re.compile(r"(ToCopy|Clone|Alias)Backward0")
_LINEAR = re.compile(
    r"(Add|Sub|Mul|Div|Neg|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice"
    r"|Index|MaskedSelect|MaskedFill|Where)Backward\d"
)
_TAKES_A_CPU_SCALAR = re.compile(r"(Add|Sub|Mul|Div|Neg|Sum|Mean)Backward\d")
# These pass each input through, as the output with the same index.
_PASS_THROUGH = ("_DDPSinkBackward", "BackwardHookFunctionBackward")
_FULL_REDUCTIONS = ("SumBackward0", "MeanBackward0")
_MAX_NODES = 32
_HAS_UNPACK_HOOK = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")

_Edge = tuple[Any, int]


class LinearOp(NamedTuple):
    """An autograd node between a cross-entropy and the loss, with the gradients on its sides."""

    node: Any
    grad_output: Tensor
    grad_input: Tensor


@dataclass
class LossPath:
    """How a loss was computed from its cross-entropy.

    Attributes:
        ops: The operations in between, the last one first. Copies and casts are left out.
        top_grads: The largest value in each one's ``grad_input``, on the host. None if it is empty.
        node: The cross-entropy's autograd node.
        averaged: Whether the cross-entropy took the mean itself.
        token_shape: The shape of its labels.
        device: Where the loss is.
        vouched: Whether an adapter has called ``mark_token_mean`` on the loss.
    """

    ops: list[LinearOp] = field(default_factory=list)
    top_grads: list[Tensor | None] = field(default_factory=list)
    node: Any = None
    averaged: bool = False
    token_shape: tuple[int, ...] = ()
    device: torch.device | str = "cpu"
    vouched: bool = False


@dataclass(frozen=True)
class CrossEntropyInfo:
    """A loss whose gradient is ``scale`` times that of a cross-entropy summed over label tokens.

    Attributes:
        targets: The number of label tokens or, with class weights, the sum of their weights.
        scale: NaN if it is not the same for all label tokens.
        classes: The number of classes, such as the vocabulary's size.
        path: The evidence for ``token_mean.TokenMeanProof``.
    """

    targets: Tensor
    scale: Tensor
    classes: int
    path: LossPath | None = field(default=None, compare=False, repr=False)


def mark_cross_entropy(
    result: Tensor,
    labels: Tensor,
    keep: Tensor,
    classes: int,
    class_weights: Tensor | None,
    factor: Tensor | None,
) -> None:
    """Mark ``result`` as a cross-entropy: per token, or summed and multiplied by ``factor``.

    The other tensors may be copies on the host, which then saves a sync.
    """
    node: Any = result.grad_fn
    if node is not None:
        averaged = factor is not None
        if factor is None and result.dim() == 0:
            factor = torch.ones((), device=keep.device)
        node.metadata[_MARK] = _token_counts(labels, keep, class_weights), factor, classes, averaged


def mark_as_copy(result: Tensor) -> None:
    """Mark an operation of fixkit's own, on a cross-entropy, that passes its gradient through."""
    node: Any = result.grad_fn
    if node is not None:
        node.metadata[_COPY] = True


def mark_token_mean(loss: Tensor) -> None:
    """State that the framework's own code, at any batch size, averages this loss over tokens."""
    node: Any = loss.grad_fn
    if node is not None:
        node.metadata[_VOUCHED] = True


def without_loss_scale(
    loss: Any, divisors: Container[int], factors: Container[int] = ()
) -> tuple[Any, float]:
    """Undo a trainer's ``loss * factor / divisor``, as far as the loss's graph ends in that.

    Returns:
        A tensor that stands for the loss before, and the scale that the trainer applied to it.
    """
    if (node := getattr(loss, "grad_fn", None)) is None:
        return loss, 1.0
    edge, numbers = (node, loss.output_nr), []
    for name, candidates in (("DivBackward0", divisors), ("MulBackward0", factors)):
        number = _python_integer(edge[0]) if edge[0].name() == name else None
        if number and number in candidates:
            edge = edge[0].next_functions[0]
        numbers.append(number if number and number in candidates else 1)
    if edge[0] is node:
        return loss, 1.0
    own = loss * (numbers[0] / numbers[1])
    if own.grad_fn is None:  # Gradients are off.
        return loss, 1.0
    own.grad_fn.metadata[_EQUALS] = edge
    return own, numbers[1] / numbers[0]


def _python_integer(node: Any) -> int | None:
    """Return the second operand of a product or quotient, if it was a Python integer."""
    if node.next_functions[1][0] or may_be_offloaded(node._raw_saved_other):
        return None
    # torch saves that as a tensor, but one that has no say in type promotion.
    other, narrow = node._saved_other, torch.zeros((), dtype=torch.int8)
    with torch._C._DisableTorchDispatch():  # A dispatch mode would be given the integer again.
        return int(other) if torch.result_type(other, narrow) == narrow.dtype else None


def cross_entropy_info(loss: object) -> CrossEntropyInfo | None:
    """Describe ``loss``. None for any other loss, or if compiling or offloading hides its graph.

    The description is on the host, after at most one sync.
    """
    if type(loss) is not Tensor or loss.grad_fn is None or loss.numel() != 1:
        return None
    if not _HAS_UNPACK_HOOK and _saved_tensors_hooks_are_on():
        return None
    device = loss.device if loss.dim() else "cpu"
    grad_output = torch.ones(loss.shape, dtype=torch.float32, device=device)
    node: Any = loss.grad_fn
    path = LossPath(device=loss.device, vouched=_VOUCHED in node.metadata)
    try:
        with torch.no_grad():
            info = _info_at(node.metadata.get(_EQUALS, (node, loss.output_nr)), grad_output, path)
    except RuntimeError:  # Per-token losses were broadcast, or the graph is freed already.
        return None
    if info is None:
        return None
    tops = [op.grad_input.max() if op.grad_input.numel() else None for op in path.ops]
    targets, scale, *path.top_grads = to_host(info.targets, info.scale, *tops)
    return CrossEntropyInfo(targets, scale, info.classes, path)


def _info_at(edge: _Edge, grad_output: Tensor, path: LossPath) -> CrossEntropyInfo | None:
    node, grad_output = _follow(edge, grad_output, path.ops, path.device)
    if _MARK in node.metadata:
        token_counts, factor, classes, path.averaged = node.metadata[_MARK]
        path.node, path.token_shape = node, tuple(token_counts.shape)
        return _of_tokens(grad_output, token_counts, factor, classes)
    if _is_offloaded(node):
        return None
    if _NLL.fullmatch(node.name()):
        return _of_nll(node, grad_output, path)
    if node.name() == "AddBackward0" and node._saved_alpha == 1:
        return _of_smoothed(node, grad_output, path)
    return None


def _follow(
    edge: _Edge, grad_output: Tensor, ops: list[LinearOp], device: Any, end: Any = None
) -> tuple[Any, Tensor]:
    """Return the first node that is not linear in one input, or leads to ``end``. Fills ``ops``."""
    node, output = edge
    for _ in range(_MAX_NODES):
        name, edges = node.name(), node.next_functions
        with_grad = [i for i, (following, _) in enumerate(edges) if following is not None]
        if _MARK in node.metadata:
            break
        if name in _PASS_THROUGH and (
            output == 0 or len(edges) == len(getattr(node, "_input_metadata", ()))
        ):
            edge_index = output
        elif len(with_grad) != 1 or edges[with_grad[0]][0] is end:
            break
        elif _COPIES.fullmatch(name) or _COPY in node.metadata:
            edge_index = with_grad[0]
        elif _LINEAR.fullmatch(name) and not _is_offloaded(node):
            edge_index = with_grad[0]
            if (edge_index and name.startswith("Div")) or _averages_each_sample(node, grad_output):
                break
            if grad_output.is_cpu and (
                grad_output.dim() or not _TAKES_A_CPU_SCALAR.fullmatch(name)
            ):
                grad_output = to_device(grad_output, device)
            # A scalar that was broadcast gets the sum of its copies' gradients.
            gradients = node(grad_output.sum() if name in _FULL_REDUCTIONS else grad_output)
            gradient = gradients if isinstance(gradients, Tensor) else gradients[edge_index]
            ops.append(LinearOp(node, grad_output, gradient.float()))
            grad_output = ops[-1].grad_input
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


def _of_nll(node: Any, grad_output: Tensor, path: LossPath) -> CrossEntropyInfo:
    labels, reduction = node._saved_target, node._saved_reduction  # For none, mean and sum: 0 to 2.
    path.node, path.averaged, path.token_shape = node, reduction == 1, tuple(labels.shape)
    if not reduction:
        return _of_tokens(grad_output, _nll_token_counts(node, labels), None, _classes(node))
    total = node._saved_total_weight
    if total.dtype != torch.float32:  # torch's own count is rounded in half precision.
        total = _nll_token_counts(node, labels).sum(dtype=torch.float32)
    scale = to_device(grad_output.sum() if grad_output.dim() else grad_output, total.device)
    return CrossEntropyInfo(total, scale / total if path.averaged else scale, _classes(node))


def _nll_token_counts(node: Any, labels: Tensor) -> Tensor:
    # torch gives a negative ignore_index back as an unsigned number.
    keep = labels != (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    return _token_counts(labels, keep, node._saved_weight)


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
    if not (grad_output.is_cpu and token_counts.is_cpu):
        device = grad_output.device if token_counts.is_cpu else token_counts.device
        grad_output, token_counts = to_device(grad_output, device), to_device(token_counts, device)
    if factor is not None or not token_counts.numel():
        scale = grad_output.sum() * (1 if factor is None else factor)
        return CrossEntropyInfo(token_counts.sum(dtype=torch.float32), scale, classes)
    grad_output = grad_output.reshape(token_counts.shape)
    counted = (token_counts != 0) & (grad_output != 0)
    top = torch.where(counted, grad_output, -torch.inf).max()
    is_uniform = ((grad_output == top) | ~counted).all()
    scale = torch.where(is_uniform, top, torch.nan)
    return CrossEntropyInfo((token_counts * counted).sum(dtype=torch.float32), scale, classes)


def _of_smoothed(total: Any, grad_output: Tensor, path: LossPath) -> CrossEntropyInfo | None:
    """Label smoothing adds a second term to the NLL: the mean of the same log-probabilities."""
    if any(node is None for node, _ in total.next_functions):
        return None
    nll, nll_grad = _follow(total.next_functions[0], grad_output, [], path.device)
    if not _NLL.fullmatch(nll.name()) or _is_offloaded(nll) or nll._saved_weight is not None:
        return None
    log_probs = nll.next_functions[0][0]
    if log_probs.name() == "ViewBackward0":
        log_probs = log_probs.next_functions[0][0]
    token_sums, smoothing_grad = _follow(
        total.next_functions[1], grad_output, [], path.device, end=log_probs
    )
    if token_sums.name() != "SumBackward1" or token_sums.next_functions[0][0] is not log_probs:
        return None
    first = _of_nll(nll, nll_grad, path)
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
