"""A loss with no gradient, and gradients that a scaler refuses or DDP gets never or twice."""

from __future__ import annotations

import re

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fixkit.common.modules import is_trainable
from fixkit.common.optimizers import optimizer_params
from fixkit.common.tracebacks import calls_of, objects_in
from fixkit.fixes.health import checks, model_info
from fixkit.fixes.health.findings import explanation, names, warning
from fixkit.report.finding import Finding

_NO_GRADIENT = ("does not require grad", "empty parameter list", "No inf checks were recorded")
_NON_REENTRANT = 'Pass gradient_checkpointing_kwargs={"use_reentrant": False}.'


def no_gradient(error: BaseException, model: nn.Module) -> Finding | None:
    """Say why there is nothing to backpropagate to, or to optimize."""
    if not any(sign in str(error) for sign in _NO_GRADIENT) or not list(model.parameters()):
        return None
    if not is_trainable(model):
        seen = f"Every parameter of {type(model).__name__} is frozen (requires_grad=False)."
        done = "Call requires_grad_(True) on the layers to train, or add an adapter after freezing."
        if any("peft_config" in vars(module) for module in model.modules()):
            done = "Load a saved adapter with is_trainable=True, and do not merge or freeze it."
        return explanation("detached loss", seen, done)
    losses = (call.get("self") for call in calls_of(error, "backward"))
    if not any(isinstance(loss, Tensor) and not loss.requires_grad for loss in losses):
        return None
    if not torch.is_grad_enabled():
        seen = "Autograd is turned off in this thread, so the loss has no graph."
        done = "Call torch.set_grad_enabled(True), or train outside no_grad() and inference_mode()."
        return explanation("detached loss", seen, done)
    if cut := model_info.params_in_reentrant_checkpoints(model):
        return explanation("detached loss", *checks.reentrant_checkpointing(cut))
    return checks.detached_loss_finding([n for n, p in model.named_parameters() if p.requires_grad])


def bf16_under_a_scaler(error: BaseException) -> Finding | None:
    """Find the bf16 gradients that a scaler could not unscale. CUDA has no kernel for them."""
    calls = calls_of(error, "_unscale_grads_") if "BFloat16" in str(error) else ()
    optimizers = [call["optimizer"] for call in calls if "optimizer" in call]
    gradients = (parameter.grad for parameter in optimizer_params(optimizers))
    if not any(grad is not None and grad.dtype == torch.bfloat16 for grad in gradients):
        return None
    seen = "The weights are bf16, whose gradients a gradient scaler cannot unscale on this device."
    return warning("bf16 under a scaler", seen, "bf16 needs none: use GradScaler(enabled=False).")


def unused_by_ddp(error: BaseException) -> Finding | None:
    """Name the parameters that DDP waited for. Its error gives only their indices."""
    listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", str(error))
    ddp = next(objects_in(error, DistributedDataParallel), None)
    if listed is None or ddp is None:
        return None
    synced = [
        name
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    ]
    indices = [int(index) for index in listed[1].split()]
    if max(indices) >= len(synced):  # Some were frozen since, so the indices have moved.
        return None
    unused = [synced[index] for index in indices]
    if set(unused) <= set(model_info.params_in_reentrant_checkpoints(ddp.module)):
        return warning("unused parameters", *checks.reentrant_checkpointing(unused))
    seen = f"The last loss did not depend on {names(unused)}, and DDP waits for their gradients."
    done = "Freeze them before DDP wraps the model"
    if not ddp.find_unused_parameters:
        done += ", or if only some batches use them, set find_unused_parameters=True"
    return warning("unused parameters", seen, f"{done}.")


def ready_twice(error: BaseException, model: nn.Module) -> Finding | None:
    """Explain DDP's error about a gradient that a reentrant checkpoint's own backward pass made."""
    if not re.search(r"ready (twice|only once)", str(error)):
        return None
    inside = any(hasattr(call.get("ctx"), "run_function") for call in calls_of(error, "backward"))
    if not inside:
        return None
    seen = (
        "Reentrant activation checkpointing runs a backward pass of its own for each block, so "
        "DDP counts a parameter twice if it is shared or find_unused_parameters is on."
    )
    is_transformers = any(map(model_info.is_checkpointed, model.modules()))
    done = _NON_REENTRANT if is_transformers else "Checkpoint with use_reentrant=False."
    return warning("ready twice", seen, done)
