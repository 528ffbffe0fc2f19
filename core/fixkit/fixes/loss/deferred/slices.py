"""Counts a step's tokens where the head is called on one slice of them at a time.

Each slice's logits are small, but autograd keeps them all until the backward pass.
"""

from __future__ import annotations

import weakref

from torch import Tensor

_MIN_TOKENS = 64  # Deferring costs about a millisecond a call.


class SliceCounter:
    """Follows the small calls of one head that take a gradient."""

    def __init__(self) -> None:
        self._calls: set[weakref.ref[_PendingCall]] = set()
        self._sliced = 0

    def add(self, hidden: Tensor, chunk_size: int) -> tuple[int, bool]:
        """Count a call. Return how many tokens the step has, and whether slices are long enough.

        The first slice of a longer tensor shows that in advance. Other calls are added up.
        """
        tokens, base = hidden.shape[:-1].numel(), hidden._base
        earlier = [call.tokens for ref in list(self._calls) if (call := ref()) is not None]
        if hidden.grad_fn is not None:
            call = _PendingCall(tokens)
            hidden.register_hook(call)
            self._calls.add(weakref.ref(call, self._calls.discard))
        is_long = max([tokens, *earlier]) >= min(_MIN_TOKENS, chunk_size // 2)
        if base is not None and base.shape[-1:] == hidden.shape[-1:]:
            if hidden.storage_offset() == base.storage_offset():
                self._sliced = base._cdata if is_long and base.numel() >= 2 * hidden.numel() else 0
            if base._cdata == self._sliced:
                return max(base.shape[:-1].numel(), tokens + sum(earlier)), True
        return tokens + sum(earlier), is_long


class _PendingCall:
    """A gradient hook. It counts until it is called, or is freed with a graph that never ran."""

    __torch_unserializable__ = True  # Pickling the tensor drops it without a warning.

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def __call__(self, grad: Tensor) -> None:
        self.tokens = 0
