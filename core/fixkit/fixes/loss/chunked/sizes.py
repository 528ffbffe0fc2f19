"""How many rows to work on at a time."""

import torch

_MIB = 1 << 20
# Rows in a multiple of this fill tensor-core tiles, and keep the CPU's matmul kernels busy.
_TILE = 128


def chunk_rows(width: int, device: torch.device) -> int:
    """Return the default number of tokens in a chunk of logits ``width`` wide.

    Every chunk passes over the whole weight and its gradient, so a chunk must be tall enough for
    the matmuls to be bound by arithmetic: far taller on an accelerator than on a CPU.
    """
    budget, least = (48 * _MIB, 2 * _TILE) if device.type == "cpu" else (512 * _MIB, 8 * _TILE)
    return max(least, budget // (4 * max(width, 1)) // _TILE * _TILE)


def slice_rows(width: int, device: torch.device) -> int:
    """Return how many rows of a chunk to give to element-wise code, which makes temporaries."""
    budget = 3 * _MIB if device.type == "cpu" else 128 * _MIB
    return max(1, budget // (4 * max(width, 1)))


def chunking_saves_memory(
    tokens: int, chunk: int, weight: torch.Tensor, dtype: torch.dtype
) -> bool:
    """Compare the bytes that each way needs for one entry of the vocabulary."""
    stock = 3 * 4 * tokens  # The logits, their log-softmax and a gradient, in fp32.
    ours = 4 * chunk
    if weight.requires_grad:
        ours += weight.shape[1] * dtype.itemsize  # A copy, if the logits outlive an update.
        if weight.dtype.itemsize < 4:
            ours += weight.shape[1] * 4  # The gradient's fp32 accumulator.
    return ours < stock
