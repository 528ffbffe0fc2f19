"""How many tokens to work on at a time, and whether chunks save memory at all."""

import torch

_MIB = 1 << 20
# A multiple of this many tokens fills tensor-core tiles, and keeps a CPU's matmul busy.
_TILE = 128


def chunk_rows(width: int, device: torch.device) -> int:
    """Return the default number of tokens in a chunk of logits ``width`` wide.

    Every chunk passes over the whole weight and its gradient, so a chunk needs enough tokens for
    the matmuls to be compute-bound: far more on an accelerator than on a CPU.
    """
    budget, least = (48 * _MIB, 2 * _TILE) if device.type == "cpu" else (512 * _MIB, 8 * _TILE)
    return max(least, budget // (4 * max(width, 1)) // _TILE * _TILE)


def slice_rows(width: int, device: torch.device) -> int:
    """Return how many rows of ``width`` to give element-wise code, which makes temporaries."""
    budget = 3 * _MIB if device.type == "cpu" else 128 * _MIB
    return max(1, budget // (4 * max(width, 1)))


def chunking_saves_memory(
    tokens: int, chunk: int, weight: torch.Tensor, dtype: torch.dtype
) -> bool:
    """Compare the bytes that full and chunked logits need for one entry of the vocabulary."""
    full = 3 * 4 * tokens  # The logits, their log-softmax and a gradient, in fp32.
    chunked = 4 * chunk + weight.shape[1] * dtype.itemsize  # A copy, in case the weight changes.
    if weight.requires_grad and weight.dtype.itemsize < 4:
        chunked += weight.shape[1] * 4  # The gradient's fp32 accumulator.
    return chunked < full
