"""Looks through the wrappers around an optimizer, and at the parameters that it holds."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer under a trainer's wrappers."""
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, Optimizer) and inner is not optimizer
    return unwrap_optimizer(inner) if is_wrapper else optimizer


def optimizer_params(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the parameters that these optimizers hold, each once."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(tensor): tensor for group in groups for tensor in group["params"]}.values())


def step_was_skipped(optimizer: Optimizer) -> bool:
    """Inside a step hook, whether a scaler has told a fused optimizer to skip this step."""
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf is not None and bool(found_inf)


def holds(optimizer: Optimizer, model: nn.Module) -> bool:
    """Whether the optimizer has any parameter of the model."""
    return not set(map(id, optimizer_params([optimizer]))).isdisjoint(map(id, model.parameters()))
