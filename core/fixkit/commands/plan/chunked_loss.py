"""The loss fix's buffers. It reads the labels' values, so it cannot be traced."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fixkit.commands.plan.trace import Head
from fixkit.fixes.loss.chunked import sizes


def chunked_loss_bytes(heads: Sequence[Head], chunk_tokens: int | None, device: str) -> int | None:
    """Return the loss fix's peak bytes in place of the logits; None if it would not chunk them.

    They include the gradient of the head's weight, which is allocated in the forward pass.
    """
    if not heads:
        return None
    place = torch.device(device)
    chunks = [chunk_tokens or sizes.chunk_rows(len(head.weight), place) for head in heads]
    for head, chunk in zip(heads, chunks, strict=True):
        saves = sizes.chunking_saves_memory(head.tokens, chunk, head.weight, head.dtype)
        if head.tokens <= chunk or not (chunk_tokens or saves):
            return None

    student, chunk = heads[0], chunks[0]
    weight, tokens = student.weight, student.tokens
    states, sums = sum(map(_hidden_bytes, heads)), 4 * tokens * weight.shape[1]
    is_fp16 = student.dtype == torch.float16
    if not weight.requires_grad:
        return 2 * states + len(heads) * sums + _chunk_bytes(heads, chunk, place)
    if not (is_fp16 or sizes.prefers_blocks(tokens, weight, student.dtype, place)):
        # The fp32 sums of a half-precision weight's gradient are cast once the chunk is freed.
        cast = weight.nbytes if weight.dtype.itemsize < 4 else 0
        return states + sums + 4 * weight.numel() + max(cast, _chunk_bytes(heads, chunk, place))

    rows = sizes.forward_rows(chunk, len(weight), student.dtype, place)
    # With a teacher, a block is also summed over two losses in fp32, from a copy for each.
    entry = sum(head.dtype.itemsize for head in heads) + 8 * (len(heads) - 1)
    columns = sizes.block_columns(tokens, chunk, len(weight), place)
    block = tokens * columns * entry
    if student.dtype.itemsize < 4:  # A slice of a product, which a CPU also copies in fp32.
        widest = max(columns, weight.shape[1])
        entries = widest * min(tokens, sizes.block_slice_rows(widest, place))
        block += entries * (6 if place.type == "cpu" else 2)
    return states + weight.nbytes + max(_chunk_bytes(heads, rows, place), states + sums + block)


def _hidden_bytes(head: Head) -> int:
    return head.tokens * head.weight.shape[1] * head.dtype.itemsize


def _chunk_bytes(heads: Sequence[Head], chunk: int, device: torch.device) -> int:
    """Return the bytes of a chunk of each head's inputs and logits, and of a slice in fp32."""
    return sum(
        chunk * sum(head.weight.shape) * head.dtype.itemsize
        + 4 * min(chunk, sizes.slice_rows(len(head.weight), device)) * len(head.weight)
        for head in heads
    )
