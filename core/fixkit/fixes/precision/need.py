"""What would become of fp16 parameters without the upcast, and so what effect the upcast has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fixkit.errors import is_out_of_memory
from fixkit.report.finding import Effect

COMPOSER_ADAM = "composer.optim.decoupled_weight_decay.DecoupledAdamW"
TORCH_ADAMS = ("torch.optim.adam.Adam", "torch.optim.adamw.AdamW")

# These divide by sqrt(v) + eps, with the mean squared gradient v in the parameter's dtype.
_DIVIDING = (
    *TORCH_ADAMS,
    COMPOSER_ADAM,
    "transformers.optimization.AdamW",
    "torch.optim.nadam.NAdam",
    "torch.optim.radam.RAdam",
    "torch.optim.rmsprop.RMSprop",
    "torch.optim.adagrad.Adagrad",
)
_DEFAULT_EPS = 1e-8
_ROUNDS_TO_ZERO = 2.0**-25  # Half of the smallest fp16 number.
_UNDERFLOW = "squared gradients underflow in fp16"


@dataclass(frozen=True)
class Need:
    """Why some parameters need fp32.

    Attributes:
        effect: That of upcasting them.
        cause: What they meet, as the end of a sentence.
        proof: ``certain`` if the run is known to fail or to be wrong, ``doubtful`` if it may well
            work, and ``unseen`` if the scaler or the optimizer cannot be seen in time.
    """

    effect: Effect
    cause: str
    proof: Literal["certain", "doubtful", "unseen"] = "certain"


@dataclass(frozen=True)
class Scaling:
    """What is known of the gradient scaler.

    Attributes:
        scaler: Whether there is one. None if unknown.
        unscales: Whether the trainer calls its ``unscale_``, whatever the optimizer.
        sharded: Whether it may be FSDP's, which accepts fp16 gradients.
    """

    scaler: bool | None = None
    unscales: bool = False
    sharded: bool = False


BF16_REQUEST = Need("changed_result", "in which small updates are lost")


def bf16_need(device: torch.device) -> Need | None:
    """Return why bf16 parameters need fp32 under a gradient scaler on this device, if they do.

    CUDA has no kernel to unscale bf16, and a CPU has. Even a fused optimizer's scaler calls it.
    """
    if device.type == "meta" or _unscales(torch.bfloat16, device):
        return None
    if not _unscales(torch.float32, device):  # This scaler is not torch's.
        return None
    cause = f"which fp16's gradient scaler cannot unscale on {device.type}; bf16 needs no scaler"
    return Need("rescued", cause)


def _unscales(dtype: torch.dtype, device: torch.device) -> bool:
    gradient, found_inf, scale = (
        torch.ones(1, dtype=kind, device=device) for kind in (dtype, torch.float32, torch.float32)
    )
    try:
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, scale)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def need_of(kind: type | None, options: Mapping[str, Any], scaling: Scaling) -> Need | None:
    """Return why the fp16 parameters of one group need fp32, or None if they train as they are.

    Args:
        kind: The optimizer's class, if it is known.
        options: Those of the group's options that are known.
        scaling: The run's scaler.
    """
    # A scaler leaves the unscaling to a fused optimizer, unless the gradients are clipped first.
    is_fused = bool(options.get("fused"))
    is_refused = scaling.unscales or (kind is not None and not is_fused)
    if scaling.scaler and is_refused and not scaling.sharded:
        return Need("rescued", "which a gradient scaler refuses to unscale")
    divides = kind is not None and step_class(kind) in _DIVIDING
    name = getattr(kind, "__name__", "")
    eps = float(options.get("eps", _DEFAULT_EPS)) if divides else 1.0
    if eps <= _ROUNDS_TO_ZERO and not is_fused:
        return Need("rescued", f"which {name} turns to NaN: eps and {_UNDERFLOW}")
    if eps <= _ROUNDS_TO_ZERO:
        return Need("changed_result", f"which fused {name} updates far too much: {_UNDERFLOW}")
    if scaling.scaler:
        return Need("changed_result", "under a gradient scaler, which needs fp32 weights")
    if scaling.scaler is None or kind is None:
        cause = "which would fail under a gradient scaler or Adam; the run may have neither"
        return Need("changed_result", cause, "unseen")
    if divides:
        return Need("changed_result", f"and {name}'s {_UNDERFLOW}", "doubtful")
    return None


def step_class(kind: type[torch.optim.Optimizer]) -> str:
    """The class that defines the ``step`` in use. torch copies it onto subclasses, name and all."""
    step: Any = getattr(kind, "step", None)
    owner = getattr(step, "__qualname__", "").rpartition(".")[0]
    return f"{getattr(step, '__module__', '')}.{owner}"
