"""The reasons to stop that show while the user's step runs on one part."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


class CannotRunApart(BaseException):
    """Says why, in whole sentences. No ``except Exception`` in the user's step can swallow it."""


class GradientWatch(TorchFunctionMode):
    """Stops a step that uses the gradients: those of a part do not exist until the last has run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise CannotRunApart(
                "The step calls `backward` on a tensor, and not through the trainer."
            )
        is_grad = getattr(func, "__self__", None) is vars(torch._C.TensorBase)["grad"]
        if is_grad and isinstance(args[0], nn.Parameter) and not torch.compiler.is_compiling():
            raise CannotRunApart("The step reads, clears or applies the gradients itself.")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_batch_norm(model: nn.Module) -> Iterator[None]:
    """Stop before a batch norm layer takes its statistics from one part."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                stack.enter_context(module.register_forward_pre_hook(_refuse_batch_statistics))
        yield


def _refuse_batch_statistics(module: Any, inputs: Any) -> None:
    if module.training or module.running_mean is None:
        name = type(module).__name__
        raise CannotRunApart(f"The model's {name} takes its statistics from the whole batch.")
