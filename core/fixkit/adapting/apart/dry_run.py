"""Runs the user's step so that it leaves no trace, and so that a sample's loss is repeatable."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fixkit.common.modules import unwrap_model
from fixkit.common.rng import preserve_rng_state
from fixkit.common.snapshot import restoring

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")
_GOLDEN_RATIO = 0.6180339887


@contextlib.contextmanager
def dry_run(model: nn.Module, owners: Sequence[object]) -> Iterator[None]:
    """Undo what the block does to the model, the random state and the attributes of ``owners``."""
    holder = nn.Module()
    holder.model = unwrap_model(model)
    with contextlib.ExitStack() as stack:
        for attributes in (vars(owner) for owner in owners if hasattr(owner, "__dict__")):
            stack.callback(_reset, attributes, dict(attributes))
            for value in attributes.values():
                if isinstance(
                    value, dict | list | set | deque | Tensor | nn.Module | torch.Generator
                ):
                    vars(holder)[f"state {id(value)}"] = value
        stack.enter_context(preserve_rng_state({p.device for p in model.parameters()}))
        stack.enter_context(_SameNoiseForEverySample())  # type: ignore[no-untyped-call]
        stack.enter_context(restoring(holder))
        yield


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


class _SameNoiseForEverySample(TorchDispatchMode):
    """Turns dropout off, and makes other random values depend only on their last index."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "_schema"):
            return op(*args, **(kwargs or {}))
        name, args, kwargs = op.overloadpacket.__name__, list(args), dict(kwargs or {})
        for place, argument in enumerate(op._schema.arguments):
            if argument.name in _DROPOUT_ARGUMENTS or (argument.name == "p" and "dropout" in name):
                if place < len(args):
                    args[place] = 0.0
                elif argument.name in kwargs:
                    kwargs[argument.name] = 0.0
        result = op(*args, **kwargs)
        name = name.rstrip("_").removesuffix("_like")
        if name == "bernoulli":
            return result.fill_(1)
        if name == "randperm":  # As in mixup. It must not happen to leave each sample in its place.
            return result.copy_(torch.arange(len(result)).roll(1))
        if name == "randint":
            bounds = [bound for bound in args if isinstance(bound, int)]
            return result.fill_(sum(bounds[:2]) // 2)
        if name == "uniform":
            low, high = args[1:] + [0.0, 1.0][len(args) - 1 :]
            return result.copy_(low + (high - low) * _spread(result))
        if name in ("rand", "randn") or op is torch.ops.aten.normal_.default:
            return result.copy_(_spread(result))
        return result


def _spread(like: Tensor) -> Tensor:
    """Return values that are spread over (0, 1), one for each index of the last dimension."""
    if like.dim() < 2:
        return torch.tensor(_GOLDEN_RATIO)
    return (torch.arange(1, like.shape[-1] + 1) * _GOLDEN_RATIO).frac()
