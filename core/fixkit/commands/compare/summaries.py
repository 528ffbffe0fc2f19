"""Small summaries of large tensors, from which the distance between two runs can be estimated.

Equal norms can hide different directions. A random projection keeps distances, whichever elements
differ; a sample keeps single elements. Both use generators of their own, and little memory.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fixkit.common.tensors import is_dtensor, is_fsdp1_flat, is_zero3, local_shard

SIZE = 508
_COLUMNS = 127  # A prime, so that a column does not follow one of the weight's.
_ROWS = 4096


@dataclass
class Summary:
    """A tensor's norm, its projection ``[SIZE]`` and its sample ``[SIZE]``.

    A tensor of at most ``SIZE`` elements is its own projection and its own sample.
    """

    norm: float
    projection: NDArray[Any]
    sample: NDArray[Any]

    def scaled(self, factor: float) -> "Summary":
        """Return the summary of the tensor times a positive factor."""
        return Summary(self.norm * factor, self.projection * factor, self.sample * factor)


def local_values(tensor: Tensor) -> Tensor:
    """Return this rank's elements, flat."""
    local = local_shard(tensor).detach()
    if local.is_meta:  # Torch can take a step with no values at all.
        return torch.tensor([math.nan])
    if local.layout != torch.strided:
        local = local.to_dense()
    if hasattr(local, "__tensor_flatten__"):  # Such as a quantised weight.
        local = local.dequantize()
    return (torch.view_as_real(local) if local.is_complex() else local).reshape(-1)


def summarize(flat: Tensor) -> Summary:
    """Return the summary of a tensor of one dimension."""
    if len(flat) <= SIZE:
        values = flat.cpu().double().numpy().copy()
        return Summary(float(np.linalg.norm(values)), values, values)
    # A change is the difference of two projections, so they need more digits than the weights.
    dtype = torch.float32 if flat.device.type == "mps" else torch.float64
    signs = _signs(flat.device, dtype)
    total = signs.new_zeros(len(signs), _COLUMNS)
    for index, chunk in enumerate(flat.split(_ROWS * _COLUMNS)):
        rows = torch.nn.functional.pad(chunk.to(dtype), (0, -len(chunk) % _COLUMNS))
        rows = rows.view(-1, _COLUMNS)
        total += signs.roll(index, 1)[:, : len(rows)] @ rows
    projection = total.flatten().cpu().double().numpy() / math.sqrt(len(signs))
    positions = torch.from_numpy(np.random.default_rng(0).integers(len(flat), size=SIZE))
    return Summary(norm(flat), projection, flat[positions.to(flat.device)].cpu().double().numpy())


def zeros(numel: int) -> Summary:
    """Return the summary of a gradient that does not exist."""
    return Summary(0.0, np.zeros(min(numel, SIZE)), np.zeros(min(numel, SIZE)))


def norm(flat: Tensor) -> float:
    """Return the 2-norm, without a copy of the whole tensor."""
    chunks = flat.split(_ROWS * _COLUMNS)
    return math.hypot(*torch.stack([chunk.float().norm() for chunk in chunks]).tolist())


def replicas(parameter: Any, world_size: int) -> float:
    """Return how many ranks hold the part of a parameter that this one holds."""
    if is_dtensor(parameter):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return float(world_size / math.prod(size for size, how in sizes if not how.is_replicate()))
    return 1 if is_fsdp1_flat(parameter) or is_zero3(parameter) else world_size


@functools.cache
def _signs(device: torch.device, dtype: torch.dtype) -> Tensor:
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (SIZE // _COLUMNS, _ROWS))
    return torch.from_numpy(signs).to(device, dtype)
