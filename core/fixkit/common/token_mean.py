"""Proves that a mean cross-entropy would be a mean over tokens in a larger batch too.

With one sample in a batch, a mean over its tokens equals a mean over samples of their own means.
The two are told apart by what else the step has computed:

- If one operation averages all label tokens and the step returns its result, nothing is left that
  could combine samples.
- If more operations follow, such as ``0 +`` or ``/ 1``, they may be a loop over samples. They are
  not, once that one mean has been seen to take in the tokens of several samples.
"""

from __future__ import annotations

import math
import re
from typing import Any

from fixkit.common.loss_graph import CrossEntropyInfo, LinearOp, LossPath

_ON_EACH_TOKEN = re.compile(
    r"(LogSoftmax|ToCopy|Clone|Alias|View|UnsafeView|ReshapeAlias|Unsqueeze|Squeeze|Transpose"
    r"|Permute|Slice|Select|Index|IndexSelect|Add|Mul|Div|Tanh|Mm|Addmm)Backward\d"
)
_MAX_NODES = 24


class TokenMeanProof:
    """Judges the losses of one run. A batch of several samples also speaks for later ones."""

    def __init__(self) -> None:
        self._spanning: set[tuple[str, ...]] = set()

    def holds(self, info: CrossEntropyInfo) -> bool:
        """Whether a loss that equals the mean over its label tokens is proved to be one."""
        path = info.path
        if path is None or path.vouched:
            return True
        later_ops = _ops_after_the_mean(info, path)
        picks, sizes = _source_of_tokens(path.node)
        if later_ops is None or picks or any(_picks_a_sample(op.node, 2) for op in path.ops):
            return False
        names = tuple(op.node.name() for op in later_ops if not _reduces_a_scalar(op))
        if names and _spans_samples(path.token_shape, sizes):
            self._spanning.add(names)
        return not names or names in self._spanning


def _ops_after_the_mean(info: CrossEntropyInfo, path: LossPath) -> list[LinearOp] | None:
    """Return the operations that follow the one mean over all tokens. None if there is none."""
    if path.averaged:
        return path.ops
    for index, op in reversed(list(enumerate(path.ops))):
        if op.node.name().startswith(("Div", "Mean")):
            if op.grad_output.dim():
                return None
            # Weights of samples before the division would cancel in a batch of one.
            top, scale = path.top_grads[index], float(info.scale)
            is_plain = top is not None and math.isclose(float(top), scale, rel_tol=1e-6)
            return path.ops[:index] if is_plain or not float(info.targets) else None
    return None


def _reduces_a_scalar(op: LinearOp) -> bool:
    """Whether it is as in ``loss.mean()``, which scripts have for ``DataParallel``."""
    return bool(op.node.name().startswith(("Mean", "Sum")) and not op.grad_input.dim())


def _source_of_tokens(loss_node: Any) -> tuple[bool, tuple[int, ...]]:
    """Go back from a cross-entropy to logits or hidden states of shape ``[B, S, width]``.

    Returns:
        Whether a sample is taken out of them on the way, and their shape if they are found.
    """
    node = loss_node
    for _ in range(_MAX_NODES):
        inputs = node.next_functions
        node = inputs[node.name() == "AddmmBackward0"][0] if inputs else None
        if node is None:
            break
        if _picks_a_sample(node, 3):
            return True, ()
        if not _ON_EACH_TOKEN.fullmatch(node.name()):
            break
        if len(sizes := _input_sizes(node)) == 3:
            return False, sizes
    return False, ()


def _picks_a_sample(node: Any, dims: int) -> bool:
    """Whether the node drops the first axis of a tensor with at least ``dims`` axes."""
    name = node.name()
    if name.startswith("Unbind"):
        return True
    if not name.startswith(("SelectB", "Squeeze")) or len(sizes := _input_sizes(node)) < dims:
        return False
    return bool(node._saved_dim == 0 if name.startswith("Select") else sizes[0] == 1)


def _input_sizes(node: Any) -> tuple[int, ...]:
    return tuple(getattr(node, "_saved_self_sym_sizes", ()))


def _spans_samples(token_shape: tuple[int, ...], source_sizes: tuple[int, ...]) -> bool:
    """Whether there are more tokens than one sample has, whichever axis is the batch's."""
    axes = token_shape if len(token_shape) > 1 else source_sizes[:2]
    return bool(axes) and axes[0] > 1 and math.prod(token_shape) > max(axes)
