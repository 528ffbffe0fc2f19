"""The memory that follows from the parameters alone, and that of the chunked loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fixkit.commands.plan.repeats import stacks
from fixkit.commands.plan.trace import Head
from fixkit.fixes.loss.chunked.sizes import chunk_rows, chunking_saves_memory, slice_rows


def size_of(tensors: Sequence[Tensor]) -> int:
    """Return the bytes of ``tensors``."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def optimizer_state(optimizer: str, trainable: Sequence[Tensor]) -> int:
    """Return the bytes that the optimizer keeps between steps."""
    if optimizer == "adafactor":  # A number for each row and each column.
        matrices = (p for p in trainable if p.dim() > 1)
        counts = (p.numel() // p.shape[-1] + p.numel() // p.shape[-2] for p in matrices)
        return 4 * (sum(counts) + sum(p.numel() for p in trainable if p.dim() <= 1))
    if optimizer == "adamw-8bit":  # A scale for each 256 values; small tensors are not quantised.
        large = sum(p.numel() for p in trainable if p.numel() >= 4096)
        return 2 * (large + large // 64 + size_of([p for p in trainable if p.numel() < 4096]))
    return {"sgd": 0, "sgd-momentum": 1}.get(optimizer, 2) * size_of(trainable)


def optimizer_workspace(optimizer: str, trainable: Sequence[Tensor], device: str) -> int:
    """Return the bytes of the temporaries of one update."""
    largest = max(trainable, key=torch.numel)
    if optimizer == "adamw":
        # On CUDA torch takes every square root at once (foreach); on a CPU, one tensor at a time.
        return size_of(trainable) if device == "cuda" else 2 * size_of([largest])
    if optimizer in ("adafactor", "adamw-8bit", "adamw-stochastic"):
        # They work on fp32 copies of one tensor at a time. On CUDA, torchao's step is compiled.
        copies = 1 if device == "cuda" and optimizer != "adafactor" else 3
        return copies * 4 * largest.numel()
    return 0


def fsdp_workspace(model: nn.Module) -> int:
    """Return what FSDP holds unsharded, with each block a unit and the rest in the root.

    That is the root, a block and the next one, and a block's gradients on their way out, in fp32.
    """
    blocks = [list(block.parameters()) for stack in stacks(model) for block in stack]
    root = size_of(list(model.parameters())) - sum(map(size_of, blocks))
    largest = max(blocks, key=size_of, default=[])
    return root + 2 * size_of(largest) + 4 * sum(p.numel() for p in largest if p.requires_grad)


def chunked_loss(heads: Sequence[Head], chunk_tokens: int | None, device: str) -> int | None:
    """Return the most that the loss fix holds in place of the logits; None if it steps aside.

    It looks at the labels' values, so it cannot be traced. These are the buffers of ``HeadPass``.
    """
    place = torch.device(device)
    losses = len(heads)  # With a teacher, the divergence is a second pass over the model's head.
    total = 0
    for index, head in enumerate(heads):
        width, depth = head.weight.shape
        chunk = chunk_tokens or chunk_rows(width, place)
        saves = chunk_tokens or chunking_saves_memory(head.tokens, chunk, head.weight, head.dtype)
        if head.tokens <= chunk or not saves:
            return None
        total += (chunk * width + (head.tokens + chunk) * depth) * head.dtype.itemsize
        total += min(chunk, slice_rows(width, place)) * width * 4
        if index == 0:
            total += losses * head.tokens * depth * 4
            if head.weight.requires_grad:
                total += losses * width * depth * 4
    return total or None
