"""Tells apart the calls of ``torch.utils.checkpoint``.

A checkpointed function runs twice, and must save the same tensors both times. Deferred logits that
it makes itself start afresh each time. Ones from outside might be chunked in the first run and real
by the second, which would pair the wrong tensors, so they are made real before they are used.
"""

import sys
from types import FrameType

from torch.utils import checkpoint


def checkpoint_region() -> object | None:
    """Return an object that stands for the innermost run of a checkpointed function, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(checkpoint):
        frame = frame.f_back
    # A frame's id is reused, and a frame cannot be weakly referenced; its locals die with it.
    return None if frame is None else frame.f_locals.setdefault("_fixkit_region", object())
