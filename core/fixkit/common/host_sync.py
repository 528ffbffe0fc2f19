"""Moves values between the host and an accelerator with as few host syncs as possible.

A sync drains the device's queue of kernels, and is an error while a CUDA graph is captured. Its
cost hardly depends on the size of the copy, so values that are not urgent wait for the next one.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

_waiting: weakref.WeakSet[PendingRead] = weakref.WeakSet()
_lock = threading.Lock()  # DataParallel and autograd have threads of their own.


class PendingRead:
    """A tensor that comes to the host with the next sync of its device. Do not write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        if needs_sync(self._tensor):
            with _lock:
                _waiting.add(self)

    @property
    def has_arrived(self) -> bool:
        """Whether ``result`` needs no sync."""
        return not needs_sync(self._tensor)

    def result(self) -> Tensor:
        """Return the tensor on the CPU. If that takes a sync, all that wait for one share it."""
        if not self.has_arrived:
            with _lock:
                due = [one for one in _waiting if one._tensor.device == self._tensor.device]
                for one, value in zip(due, _copy_at_once([d._tensor for d in due]), strict=True):
                    one._tensor = value
                    _waiting.remove(one)
        return self._tensor


def to_host(*tensors: Tensor | None) -> list[Any]:
    """Return the tensors on the CPU, outside autograd, in one sync for each device. None stays."""
    reads = [None if tensor is None else PendingRead(tensor) for tensor in tensors]
    return [None if read is None else read.result() for read in reads]


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """``tensor.to(device)``, without a sync if it comes from the host."""
    # CUDA stages pageable memory before it returns. MPS would read it later, when it may be freed.
    is_safe = tensor.is_cpu and torch.device(device).type not in ("cpu", "mps")
    return tensor.to(device, non_blocking=is_safe)


def needs_sync(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor on an accelerator."""
    return type(tensor) is Tensor and not (tensor.is_cpu or tensor.is_meta)


def is_capturing() -> bool:
    """Whether a CUDA graph, or another backend's, is recording this thread's kernels."""
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend: Any = vars(torch).get(name)
        can_capture = hasattr(backend, "is_current_stream_capturing") and backend.is_initialized()
        if can_capture and backend.is_current_stream_capturing():
            return True
    return False


def _copy_at_once(tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) <= 1:
        return [tensor.cpu() for tensor in tensors]
    dense = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    raw = [tensor.view(-1).view(torch.uint8) for tensor in dense]
    parts = torch.cat(raw).cpu().split([len(part) for part in raw])
    # The clone aligns a part's address for its dtype.
    return [p.clone().view(t.dtype).view(t.shape) for p, t in zip(parts, tensors, strict=True)]
