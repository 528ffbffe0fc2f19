"""Adds rows to the embeddings and the head, in place."""

from collections.abc import Hashable, Sequence

import torch

from fixkit.fixes.tokenizer.layout import record_size, vocabulary_axes
from fixkit.fixes.tokenizer.model import TextModel


def grow(model: TextModel, size: int, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    """Extend every tensor that counts tokens to ``size``, keeping each one's identity.

    A new row is the mean of the old ones. That needs no random numbers, is the same on every rank,
    and gives a new token the mean logit, so the old tokens' probabilities hardly move.

    Returns:
        Whether an optimizer's state could not be extended and starts afresh.
    """
    old, axes = model.rows, vocabulary_axes(model)
    # Everything is allocated first, so that running out of memory changes nothing.
    values: list[tuple[torch.Tensor, torch.Tensor]] = []
    shared: dict[Hashable, torch.Tensor] = {}
    stale = []
    for tensor, dim in axes:
        place: Hashable = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        place = id(tensor) if tensor.is_meta else place  # There, every address is 0.
        if place not in shared:
            shared[place] = _extended(tensor, dim, size, mean_row(tensor, dim))
        values.append((tensor, shared[place]))
        followers = [] if tensor.grad is None else [tensor.grad]
        for optimizer in optimizers:
            state = optimizer.state.get(tensor, {})
            tensors = [v for v in state.values() if isinstance(v, torch.Tensor) and v.numel() > 1]
            if all(v.shape == tensor.shape and v.is_floating_point() for v in tensors):
                followers += tensors
            else:  # Factored or quantised.
                stale.append((optimizer, tensor))
        values += [(follower, _extended(follower, dim, size, None)) for follower in followers]

    for tensor, value in values:
        if tensor.requires_grad:
            # Autograd remembers a leaf's shape while any graph uses it, until its dtype changes.
            other = torch.float16 if value.dtype == torch.float32 else torch.float32
            tensor.data = value.new_empty(0, dtype=other)
        tensor.data = value
    for optimizer, tensor in stale:
        del optimizer.state[tensor]
    record_size(model, [tensor for tensor, _ in axes], old, size)
    return bool(stale)


def mean_row(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Return the mean along ``dim``, summed in high precision a few rows at a time."""
    dtype = torch.float32 if tensor.device.type == "mps" else torch.float64
    chunks = tensor.detach().split(1024, dim)
    sums = [chunk.sum(dim, keepdim=True, dtype=dtype) for chunk in chunks]
    return torch.stack(sums).sum(0) / tensor.shape[dim]


def _extended(tensor: torch.Tensor, dim: int, size: int, row: torch.Tensor | None) -> torch.Tensor:
    shape = list(tensor.shape)
    shape[dim] = size - shape[dim]
    extra = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
    if row is not None:
        extra.copy_(row)
    return torch.cat([tensor.detach(), extra.to_sparse(1) if tensor.is_sparse else extra], dim)
