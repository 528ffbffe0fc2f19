"""The loop over chunks of tokens.

For each chunk, the loop computes the logits, lets a ``ChunkOp`` turn them into results and
overwrite them with their gradient, and backpropagates that to the head's inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.common.host_sync import to_device
from fixkit.fixes.loss.chunked.accumulators import Accumulator
from fixkit.fixes.loss.chunked.linear import ChunkProjector, HeadSlice, LinearInputs
from fixkit.fixes.loss.chunked.positions import Positions, spans, subset
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.torch_utils import at_least_fp32, without_autocast


class ChunkOp:
    """Computes each token's results, such as its loss, from that token's logits alone.

    Attributes:
        accepts_strided: Whether it accepts logits that are not contiguous.
        widens: Whether its first step is to cast the logits to at least fp32.
        extra_inputs: Tensors besides the heads' inputs that require a gradient.
    """

    accepts_strided = True
    widens = False
    extra_inputs: Sequence[Tensor] = ()

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        """Return the results, ``[tokens, ...]`` each. Only the first is differentiable.

        Args:
            logits: ``[tokens, width]`` for each head. The op may overwrite them.
            positions: Which tokens of the loop these are.
            grad_output: The gradient of the first result. If given, the op overwrites the logits
                with their gradient, for each head that requires one.
        """
        raise NotImplementedError

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        """Whether the op makes no large temporary, and so can take a whole chunk at once."""
        return False

    def take_extra_grads(self) -> list[Tensor | None]:
        """Return the gradients of ``extra_inputs`` accumulated since the last call."""
        return []


class FusedOp(ChunkOp):
    """A loss with a hand-written gradient, which reaches its first head only.

    Given a few statistics of each token's softmax, that gradient can be computed for any block of
    the vocabulary, without the rest.
    """

    widens = True

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        return self.loss_and_statistics(logits, positions, grad_output)[:1]

    def loss_and_statistics(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Do as ``__call__`` does, and return the statistics too, ``[tokens, k]``."""
        raise NotImplementedError

    def block_gradient(
        self, logits: Sequence[Tensor], start: int, width: int, statistics: Tensor, grad: Tensor
    ) -> None:
        """Overwrite ``logits[0]`` with its gradient, which at a label may be anything.

        Args:
            logits: ``[tokens, columns]`` for each head, from vocabulary entry ``start`` on.
            width: The size of the whole vocabulary.
            grad: ``[tokens]``, the gradient of the losses.
        """
        raise NotImplementedError

    def label_gradient(
        self, positions: Positions, statistics: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return each token's label and the gradient of its logit, if the loss has labels."""
        return None


@dataclass
class ChunkLoop:
    """Runs a ``ChunkOp`` over the logits of one or more heads.

    Attributes:
        chunk_size: How many tokens' logits exist at a time.
        kept: The positions of the tokens to compute, or None for all. The others give zero.
    """

    heads: Sequence[HeadSlice]
    chunk_op: ChunkOp
    num_tokens: int
    chunk_size: int
    kept: Tensor | None = None

    @property
    def num_kept(self) -> int:
        """How many tokens are computed."""
        return self.num_tokens if self.kept is None else len(self.kept)

    @property
    def trained(self) -> list[LinearInputs]:
        """The heads that the gradient reaches, once each."""
        return list(dict.fromkeys(head.linear for head in self.heads if head.takes_grad))

    def run(
        self,
        grad_output: Tensor | None = None,
        accumulators: Mapping[LinearInputs, Accumulator] | None = None,
        *,
        read: Callable[[Positions], Tensor] | None = None,
    ) -> list[Tensor]:
        """Return the results. The loop never syncs with the device.

        Args:
            grad_output: ``[num_tokens, ...]``, the gradient of the first result. Without it, no
                gradients are computed.
            accumulators: Take the gradients of the heads in ``trained``.
            read: Returns the first head's logits of some tokens, in place of a matmul.
        """
        first = self.heads[0].linear
        widest = max(head.width for head in self.heads)
        in_place = self.chunk_op.is_in_place([head.linear.dtype for head in self.heads])
        slice_size = self.chunk_size if in_place else slice_rows(widest, first.device)
        column_major = in_place and first.device.type == "cpu" and self.chunk_op.accepts_strided
        results: list[Tensor] = []
        widens = self.chunk_op.widens and not in_place and grad_output is None
        widen = _Widener() if widens and first.device.type == "cpu" else list
        with torch.no_grad(), without_autocast(first.device):
            projectors = [
                ChunkProjector(
                    head, self.chunk_size, self.num_kept, column_major=column_major and not read
                )
                for head in self.heads[read is not None :]
            ]
            for start, stop in spans(0, self.num_kept, self.chunk_size):
                chunk = subset(self.kept, slice(start, stop))
                logits = [project(chunk) for project in projectors]
                for low, high in spans(0, stop - start, slice_size):
                    positions = subset(chunk, slice(low, high))
                    logits_slice = [part[low:high] for part in logits]
                    if read is not None:
                        logits_slice.insert(0, read(positions))
                    grad_slice = None if grad_output is None else grad_output[positions]
                    parts = self.chunk_op(widen(logits_slice), positions, grad_slice)
                    results = results or [
                        p.new_zeros((self.num_tokens, *p.shape[1:])) for p in parts
                    ]
                    for result, part in zip(results, parts, strict=True):
                        result[positions] = part
                if accumulators is not None:
                    for head, project, grad in zip(self.heads, projectors, logits, strict=True):
                        if head.takes_grad:
                            accumulators[head.linear].add(project, grad)
        return results or [
            torch.zeros(self.num_tokens, dtype=at_least_fp32(first.dtype), device=first.device)
        ]


class _Widener:
    """Casts slices of logits to fp32 in reused memory. A CPU would fault in new pages for each."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}

    def __call__(self, logits: list[Tensor]) -> list[Tensor]:
        for index, part in enumerate(logits):
            if part.dtype != at_least_fp32(part.dtype):
                if index not in self._buffers:  # The first slice is the longest.
                    self._buffers[index] = part.new_empty(part.shape, dtype=torch.float32)
                logits[index] = self._buffers[index][: len(part)].copy_(part)
        return logits


def positions_where(keep: Tensor, device: torch.device | None = None) -> Tensor | None:
    """Return ``ChunkLoop.kept`` for a flat boolean mask. One on the host needs no sync."""
    kept = keep.nonzero().squeeze(1)
    return None if len(kept) == len(keep) else to_device(kept, device or keep.device)
