"""What logits keep if they outlive a backward pass: a copy of the weight, or their values.

The optimizer's step comes next, and is often the peak. Without fixkit the values would be alive
then, so a copy of the weight is kept only if it is smaller, or if a loss still needs it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable

import torch

from fixkit.fixes.loss.deferred.head import WeightSnapshot
from fixkit.fixes.loss.deferred.storage import LazyStorage, lazy_storages

WeakSnapshot = Callable[[], WeightSnapshot | None]

_lock = threading.RLock()  # Each device has a thread of its own in a backward pass.


def release_weights_after_backward(trained: WeakSnapshot) -> None:
    """Call in a head's backward pass. ``trained`` gives its snapshot, if the weight is trained.

    Copies are released at once. A snapshot that shares the weight's memory is free until the end.
    """
    with _lock:
        _store_smaller_logits(lambda: None)

    def release() -> None:
        with _lock:
            _store_smaller_logits(trained)
        if (alive := trained()) is not None:
            alive.unshare()

    torch.autograd.Variable._execution_engine.queue_callback(release)


def _store_smaller_logits(trained: WeakSnapshot) -> None:
    readers: dict[tuple[int, int], set[LazyStorage]] = defaultdict(set)
    for storage in lazy_storages():
        assert storage.node is not None
        for snapshot in (head.snapshot for head in storage.node.saved_heads()):
            if snapshot.is_copy or snapshot is trained():
                readers[id(snapshot.values), snapshot.values.nbytes].add(storage)
    for (_, weight_bytes), storages in readers.items():
        is_smaller = sum(storage.nbytes for storage in storages) < weight_bytes
        if is_smaller and not any(map(_awaits_backward, storages)):
            for storage in storages:
                _store(storage)


def _awaits_backward(storage: LazyStorage) -> bool:
    uses = [head.use for head in storage.node.saved_heads()] if storage.node else []
    return storage.is_in_loss or any(use.takes_grad and not use.is_backpropagated for use in uses)


def _store(storage: LazyStorage) -> None:
    if storage.node is not None:
        for head in storage.node.saved_heads():
            head.use.outlived_backward()
        storage.store()
