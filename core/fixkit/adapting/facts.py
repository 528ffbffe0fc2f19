"""Small questions that every adapter asks about a model or an optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


def on_meta(model: nn.Module) -> bool:
    """Whether any tensor of the model has yet to get memory."""
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def holds(optimizer: Optimizer, model: nn.Module) -> bool:
    """Whether the optimizer has any parameter of the model."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(parameter) in held for parameter in model.parameters())


@contextlib.contextmanager
def rereading_if_cast(model: nn.Module, reread: Callable[[], object] | None) -> Iterator[None]:
    """Call ``reread`` if the block changes a dtype: a checkpoint read before it was rounded."""
    before = [parameter.dtype for parameter in model.parameters()]
    yield
    if reread is not None and before != [parameter.dtype for parameter in model.parameters()]:
        reread()
