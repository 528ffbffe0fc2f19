"""How much of the logits to work on at a time, and which way suits a head's shape.

In the comments, a head has N tokens, hidden size H and a vocabulary of V.
"""

import torch

from fixkit.fixes.loss.torch_utils import at_least_fp32

_MIB = 1 << 20
# A multiple of this many tokens fills tensor-core tiles, and keeps a CPU's matmul busy.
_TILE = 128
# Tensor cores need the contiguous axis of each matrix to be a multiple of this many entries.
_ALIGNMENT = 8
_UNALIGNED_DEVICES = ("cpu",)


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


def block_slice_rows(columns: int, device: torch.device) -> int:
    """The same for a block. Its code has less to do for each slice, so on a CPU one fits in L2."""
    return slice_rows(columns * (3 if device.type == "cpu" else 1), device)


def forward_rows(chunk: int, width: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the tokens in a chunk when only the loss is computed, before a pass by blocks."""
    if chunk != chunk_rows(width, device) or dtype == at_least_fp32(dtype):
        return chunk
    return max(_TILE, chunk // 2 // _TILE * _TILE)


def block_columns(tokens: int, chunk: int, width: int, device: torch.device) -> int:
    """Return how many vocabulary entries are in a block, which has the logits of all tokens.

    If the user chose ``chunk``, a block holds no more logits than that many tokens have.
    """
    tokens = max(tokens, 1)
    if chunk != chunk_rows(width, device):
        columns = chunk * width // tokens
    else:
        # Every block passes over the hidden states' gradient, so it must not be too narrow.
        entries, least = (_MIB, 8 * _TILE) if device.type == "cpu" else (32 * _MIB, 16 * _TILE)
        columns = max(least, entries // tokens // _TILE * _TILE)
    return max(1, aligned_part(min(columns, width), device))


def aligned_part(width: int, device: torch.device) -> int:
    """Return how many of ``width`` columns one matmul should take; another takes the few left."""
    if device.type in _UNALIGNED_DEVICES or width < _ALIGNMENT:
        return width
    return width - width % _ALIGNMENT


def row_stride(width: int, device: torch.device) -> int:
    """Return the distance between two tokens' logits in a buffer."""
    return width if device.type in _UNALIGNED_DEVICES else width + -width % _ALIGNMENT


def scratch_rows(weight: torch.Tensor, dtype: torch.dtype) -> int:
    """Return how many tokens' logits fit in the memory of the weight's gradient."""
    return weight.shape[1] * (weight.dtype.itemsize // dtype.itemsize)


def prefers_blocks(
    tokens: int, weight: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether a scalar loss on a trained head does better by blocks of the vocabulary.

    Chunks of tokens take three matmuls, and fp32 sums of the weight's gradient. Blocks need no
    such sums, and compute the logits that do not fit in that gradient's memory twice.
    """
    if tokens <= scratch_rows(weight, dtype):
        return True
    if dtype == at_least_fp32(dtype):
        return False  # The sums are the gradient itself.
    if device.type == "cpu":
        return True  # It has no half-precision matmul with an fp32 result.
    # From 8H tokens on, the sums take no more than a quarter of the logits' memory.
    return weight.dtype.itemsize < 4 and tokens < 8 * weight.shape[1]


def prefers_logits_grad(tokens: int, weight: torch.Tensor) -> bool:
    """Whether the logits' whole gradient is smaller than fp32 sums of the weight's, 2VN < 4VH."""
    return weight.dtype.itemsize < 4 and tokens < 2 * weight.shape[1]


def chunking_saves_memory(
    tokens: int, chunk: int, weight: torch.Tensor, dtype: torch.dtype
) -> bool:
    """Compare the bytes that full and chunked logits need for one entry of the vocabulary."""
    copy = weight.shape[1] * dtype.itemsize  # Of the weight, in case it changes.
    if weight.requires_grad and weight.dtype.itemsize < 4:
        # Beside the weight's gradient, torch holds no more than the logits and their gradient.
        return copy <= 2 * dtype.itemsize * tokens
    if weight.requires_grad and weight.shape[1] > 2 * tokens:
        return False  # The weight's gradient sets the peak, with chunks or without.
    return 4 * chunk + copy < 3 * 4 * tokens  # The logits, a log-softmax and a gradient, in fp32.
