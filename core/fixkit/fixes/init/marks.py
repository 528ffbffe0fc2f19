"""Shows whether anything has written to a tensor since ``to_empty()`` made it.

Its first values are set to negative zero. That computes as zero and no initialiser writes it, and
unlike a version counter it survives casts, broadcasts and FSDP's flattening.
"""

import torch

from fixkit.fixes.init.slots import Slot

_LENGTH = 64


def head(slot: Slot) -> torch.Tensor:
    """Return the first few values that this rank holds, as a view."""
    local = slot.local
    dense = local.is_contiguous() and not local.is_meta
    return local.view(-1)[:_LENGTH] if dense else torch.empty(0, device="cpu")


def mark(slot: Slot) -> None:
    """Mark a tensor whose memory is undefined."""
    if slot.tensor.is_floating_point():
        head(slot).fill_(-0.0)


def is_marked(slot: Slot) -> bool:
    """Whether this rank can see that the mark is still there."""
    if not slot.tensor.is_floating_point() or (slot.flat is not None and slot.part.start):
        return False
    values = head(slot).float()
    return len(values) > 0 and bool(((values == 0) & values.signbit()).all())
