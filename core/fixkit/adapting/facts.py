"""Small questions that every adapter asks about a model, an optimizer or a collator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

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


def without_guard(collate_fn: Any) -> Any:
    """Return the user's own collator, from under whatever the collate fix has put around it."""
    from fixkit.collate.guard import Guard

    while isinstance(collate_fn, Guard):
        collate_fn = collate_fn.collate_fn
    return collate_fn


@contextlib.contextmanager
def rereading_if_cast(model: nn.Module, reread: Callable[[], object] | None) -> Iterator[None]:
    """Call ``reread`` if the block changes a dtype: a checkpoint read before it was rounded."""
    before = [parameter.dtype for parameter in model.parameters()]
    yield
    if reread is not None and before != [parameter.dtype for parameter in model.parameters()]:
        reread()
