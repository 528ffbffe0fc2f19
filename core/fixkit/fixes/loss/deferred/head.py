"""The head's inputs as they were when it ran, whatever is written to them afterwards.

No hook sees every write to a weight: ``.data`` and fused optimizers bump no version counter. So the
logits read a snapshot. Where torch allows, it shares the weight's memory until either is written.
"""

from __future__ import annotations

import sys
import weakref

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.backward import BackwardQueue
from fixkit.fixes.loss.chunked.linear import LinearInputs
from fixkit.fixes.loss.deferred.reporting import LogitsUse
from fixkit.fixes.loss.torch_utils import same_bits, uncompiled

_clones: set[weakref.ref[WeightSnapshot]] = set()
"""The copy-on-write snapshots of all layers, since several layers may have one weight."""


class WeightSnapshot:
    """A weight's values at one moment, in the dtype of the matmul.

    Attributes:
        source: While ``values`` is a copy-on-write clone, the weight that it was made from.
    """

    def __init__(self, values: Tensor, source: Tensor | None, history: WeightHistory) -> None:
        self.values = values
        self.source = source
        self.history = history
        if source is not None:
            _clones.add(weakref.ref(self, _clones.discard))

    def shares_memory_with(self, weight: Tensor) -> bool:
        """Whether neither has been written since the snapshot was cloned from ``weight``."""
        return self.source is not None and _place(self.values) == _place(weight)

    @property
    def is_copy(self) -> bool:
        """Whether it takes memory besides the weight's."""
        return self.source is None or not self.shares_memory_with(self.source)

    def unshare(self) -> None:
        """Take a copy now. Copy-on-write would give the new memory to the weight instead.

        A weight that is trained must keep its address, which a CUDA graph or a kernel may hold.
        """
        if self.source is not None and not self.is_copy:
            self.values = self.history.copy_of(self.source, self.source.dtype)
        self._release_source()

    def _release_source(self) -> None:
        # The weight's storage stays marked until it is next written, and torch cannot resize such
        # a storage. Asking for its address clears the mark, and copies nothing if no clone is left.
        source, self.source = self.source, None
        if source is None or not torch._C._is_cow_tensor(source):  # type: ignore[attr-defined]
            return
        clones = (ref() for ref in list(_clones))
        if not any(clone is not None and clone.shares_memory_with(source) for clone in clones):
            with torch.cuda.device_of(source):
                source.data_ptr()

    def __del__(self) -> None:
        del self.values
        if self.source is not None and not sys.is_finalizing():
            _release_source(self)


_release_source = uncompiled(WeightSnapshot._release_source)


class WeightHistory:
    """The snapshots of one layer's weight that logits still need. Equal ones share memory."""

    def __init__(self) -> None:
        self._snapshots: list[weakref.ref[WeightSnapshot]] = []

    def snapshot(
        self, weight: Tensor, dtype: torch.dtype, *, is_freed: bool, may_copy: bool
    ) -> WeightSnapshot | None:
        """Return ``weight`` as it is now.

        Args:
            is_freed: Whether its storage will be resized, as by FSDP.
            may_copy: If False, return None where it would have to be copied at once.
        """
        weight = weight.detach()
        alive = self._alive(weight.device)
        if weight.dtype == dtype and not is_freed:
            if same := next((old for old in alive if old.shares_memory_with(weight)), None):
                return same
            clone = _lazy_clone(weight)
        else:
            clone = None
        if clone is None and not may_copy:
            return None
        if clone is None:
            made = WeightSnapshot(self.copy_of(weight, dtype), None, self)
        else:
            made = WeightSnapshot(clone, weight, self)
        self._snapshots = [*(ref for ref in self._snapshots if ref()), weakref.ref(made)]
        return made

    def copy_of(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a copy of ``weight``: the latest one, if the values have not changed since."""
        copies = [old.values for old in self._alive(weight.device) if old.source is None]
        with torch.inference_mode(False):
            copy = weight.to(dtype, copy=True)
        return copies[-1] if copies and same_bits(copies[-1], copy) else copy

    def num_versions(self, device: torch.device) -> int:
        """Return how many different values of the weight are being kept."""
        return len({id(snapshot.values) for snapshot in self._alive(device)})

    def _alive(self, device: torch.device) -> list[WeightSnapshot]:
        snapshots = (ref() for ref in self._snapshots)
        return [one for one in snapshots if one is not None and one.values.device == device]


def _place(tensor: Tensor) -> tuple[object, ...]:
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _lazy_clone(weight: Tensor) -> Tensor | None:
    """Return a copy-on-write clone, if torch sees every write and would copy only the weight."""
    storage = weight.untyped_storage()
    # NumPy pins a storage's size when it takes the address. A larger storage is a flat buffer.
    if not storage.resizable() or storage.nbytes() > weight.numel() * weight.element_size():
        return None
    if weight.is_cuda:  # torch makes the copy on the default stream.
        if torch.cuda.current_stream(weight.device) != torch.cuda.default_stream(weight.device):
            return None
    elif not weight.is_cpu:
        return None
    try:
        with torch.inference_mode(False):
            return torch._lazy_clone(weight)
    except RuntimeError:  # Shared or memory-mapped.
        return None


class SavedHead(LinearInputs):
    """The inputs of one call of a head, whose logits may be read at any later time.

    ``hidden`` must be a copy that nothing else can write to.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        snapshot: WeightSnapshot,
        use: LogitsUse,
    ) -> None:
        super().__init__(hidden, weight, bias, hidden.dtype)
        if weight._base is not None:  # ``weight.T`` is a new object in each call.
            self.weight_id = id(weight._base)
        self.snapshot = snapshot
        self.use = use
        self.queue = BackwardQueue(self)

    def values(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._hidden, self.snapshot.values, self._bias

    def _hold(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._hidden = hidden
        self._bias = None if bias is None else bias.to(self.dtype, copy=True)
