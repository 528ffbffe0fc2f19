"""Real memory for a few tokens of deferred logits, so that views of them are ordinary tensors.

Nothing tells fixkit of a write to an ordinary tensor. So a ``TokenBlock`` keeps a second copy of
its values, and the logits compare the two before each use.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fixkit.fixes.loss.torch_utils import same_bits


def tokens_under(view: Tensor, width: int) -> range:
    """Return evenly spaced tokens that include all that a view of ``[tokens, width]`` shows."""
    first, column = divmod(int(view.storage_offset()), width)
    axes = [(size - 1, step) for size, step in zip(view.shape, view.stride(), strict=True)]
    last = (view.storage_offset() + sum(count * step for count, step in axes)) // width
    if column + sum(count * (step % width) for count, step in axes) >= width:
        return range(first, last + 1)  # It runs on from one token into the next.
    step = math.gcd(*(step // width for count, step in axes if count))
    return range(first, last + 1, step or 1)


class TokenBlock:
    """The values of some tokens, ``[len(tokens), width]``."""

    def __init__(self, tokens: range, values: Tensor) -> None:
        self.tokens = tokens
        self._width = values.shape[1]
        # Tokens that lie apart in the logits do here too, or ``contiguous`` would make no copy.
        self._pitch = self._width + (0 if tokens.step == 1 else 16)
        with torch.inference_mode(False):
            self.values = values.new_zeros(len(tokens), self._pitch)[:, : self._width].detach()
            self._unwritten = torch.empty_like(self.values)
        self.load(values)
        self._storage = self.values.untyped_storage()
        self._own_references = self._references()

    def load(self, values: Tensor) -> None:
        """Take over the logits' values."""
        self.values.copy_(values)
        self._unwritten.copy_(values)

    def was_written(self) -> bool:
        """Whether something has written to a view since ``load``."""
        return not same_bits(self.values, self._unwritten)

    def has_views(self) -> bool:
        """Whether any tensor that ``view`` returned, or any alias of one, is still alive."""
        return self._references() > self._own_references

    def contains(self, tokens: range) -> bool:
        """Whether all of ``tokens`` are here."""
        evenly = len(tokens) == 1 or tokens.step % self.tokens.step == 0
        return evenly and tokens[0] in self.tokens and tokens[-1] in self.tokens

    def overlaps(self, tokens: range) -> bool:
        """Whether any of ``tokens`` is here."""
        return any(token in tokens for token in self.tokens)

    def view(self, like: Tensor) -> Tensor:
        """Return the view that ``like``, a view of all the tokens, describes."""

        def moved(distance: int) -> int:
            tokens, columns = divmod(distance, self._width)
            return tokens // self.tokens.step * self._pitch + columns

        offset = moved(int(like.storage_offset()) - self.tokens.start * self._width)
        return self.values.as_strided(like.shape, [moved(step) for step in like.stride()], offset)

    def refuse_gradients(self, tensor: Tensor) -> None:
        """If ``tensor`` is a view of this block, make a write that needs a gradient raise.

        Autograd finds such a write's place in the logits' gradient from the view's offset.
        """
        if tensor._is_view() and tensor.untyped_storage()._cdata == self._storage._cdata:
            autograd = torch._C._autograd
            autograd._set_creation_meta(tensor, autograd.CreationMeta.NO_GRAD_MODE)

    def _references(self) -> int:
        return int(torch._C._storage_Use_Count(self._storage._cdata))
