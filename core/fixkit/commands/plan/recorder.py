"""Records when each storage of a traced step is allocated and freed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = GRADIENTS, ACTIVATIONS, LOGITS, WORKSPACE = range(4)

_aten = torch.ops.aten


@dataclass
class Event:
    """A change in the bytes of one kind. A free has the index of its ``allocation`` event."""

    kind: int
    size: int
    allocation: int | None = None


class Recorder(TorchDispatchMode):
    """Sees the result of every operation.

    torch's ``MemTracker`` does too, but it keeps only the peaks, which cannot be recombined for
    another optimizer or sharding, and older releases lack it.

    Attributes:
        events: The changes so far, in order.
        kind: What a new tensor counts as.
        paused: Whether new tensors count for nothing.
        gradient_shapes: Sorted shapes at which a tensor made by a backward pass is workspace: the
            gradient of a weight, before it is accumulated into ``grad``.
    """

    def __init__(self, existing: Collection[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[Event] = []
        self.kind = ACTIVATIONS
        self.paused = False
        self.gradient_shapes: set[tuple[int, ...]] = set()
        self._allocations: dict[int, int | None] = {id(t.untyped_storage()): None for t in existing}
        self._releases: dict[int, Callable[[], object]] = {}

    def allocation_of(self, tensor: Tensor) -> int | None:
        """Return the index of the event that made a live tensor's storage; None for a weight."""
        return self._allocations.get(id(tensor.untyped_storage()))

    def release_of(self, tensor: Tensor) -> Callable[[], object]:
        """Return a function that counts the tensor's storage as freed, if it is not yet."""
        return self._releases.get(id(tensor.untyped_storage()), lambda: None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _aten._local_scalar_dense.default and args[0].constant is None:
            # A fake tensor has no value. Models ask for one to take a fast path, as for a batch
            # with no padding, so zero gives the general path.
            return False if args[0].dtype == torch.bool else 0
        run = _grouped_mm if func.name() == "aten::_grouped_mm" else func
        result = run(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(tensor.untyped_storage()) not in self._allocations:
                is_cast = func is _aten._to_copy.default and self.allocation_of(args[0]) is None
                self._record(
                    tensor, WORKSPACE if is_cast or self._is_gradient(tensor) else self.kind
                )
        return result

    def _is_gradient(self, tensor: Tensor) -> bool:
        return self.kind != LOGITS and tuple(sorted(tensor.shape)) in self.gradient_shapes

    def _record(self, tensor: Tensor, kind: int) -> None:
        storage = tensor.untyped_storage()
        allocation = self._allocations[id(storage)] = len(self.events)
        size = 0 if self.paused else storage.nbytes()
        self.events.append(Event(kind, size))
        key, freed = id(storage), Event(kind, -size, allocation)
        self._releases[key] = weakref.finalize(storage, self._release, key, freed)

    def _release(self, key: int, event: Event) -> None:
        del self._allocations[key], self._releases[key]
        self.events.append(event)


def _grouped_mm(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """The matmul of a mixture of experts. Its own fake kernel takes only bf16."""
    groups = [len(offs)] if left.dim() == right.dim() == 2 else []
    groups += [len(left)] if left.dim() == right.dim() == 3 else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
