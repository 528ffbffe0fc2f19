"""What DDP will send in the coming backward pass. A collective of fixkit's must not meet it."""

from typing import Any


def skips_sync(model: Any) -> bool:
    """Whether ``model`` is a DDP wrapper inside ``no_sync``, so its gradients stay on this rank."""
    is_static = getattr(model, "static_graph", False)  # Its first pass syncs even so.
    return getattr(model, "require_backward_grad_sync", True) is False and not is_static


def uses_join(model: Any) -> bool:
    """Under DDP's ``join``, a rank that is out of batches answers only DDP's own collectives."""
    return bool(getattr(getattr(model, "_join_config", None), "enable", False))
