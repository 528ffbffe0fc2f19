"""Decides which 16-bit parameters need fp32, and words the reasons for leaving them."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fixkit.report.finding import Finding

LEFT = "left in fp16"
"""The topic of every warning that the upcast stepped aside."""

NARROW = (torch.float16, torch.bfloat16)

_SHORT = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_FSDP_CLASSES = ("FullyShardedDataParallel", "FSDPModule")
_PACKED = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Choice:
    """The parameters to upcast, and whatever else there is to say.

    Attributes:
        frozen: Parameters that are not trained, but must keep the dtype of those that are.
    """

    parameters: list[nn.Parameter]
    findings: list[Finding]
    frozen: list[nn.Parameter] = field(default_factory=list)

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that the parameters have now."""
        return tuple(dtype for dtype in NARROW if any(p.dtype == dtype for p in self.parameters))

    @property
    def kind(self) -> str:
        """The same in words."""
        return " or ".join(short(dtype) for dtype in self.dtypes)

    @property
    def setting(self) -> str:
        """The config key that asks for this upcast."""
        return "precision" if torch.float16 in self.dtypes else "precision.bf16_updates"

    def __str__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters)
        return f"{count:,} trainable parameters"


def choose(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    optimizer_class: type | None,
    scaler: bool | None,
    *,
    bf16: bool = False,
) -> Choice:
    """Pick the parameters of ``model`` that a scaler or an optimizer's state needs in fp32.

    With ``bf16``, pick also the bf16 parameters that are trained.
    """
    half = [parameter for parameter in model.parameters() if _is_trainable_half(parameter)]
    needy = [each for each in optimizers if _needs_fp32(type(innermost(each)), scaler)]
    if optimizers:
        held = _held(needy)
        chosen = [parameter for parameter in half if id(parameter) in held]
    else:
        chosen = half if _needs_fp32(optimizer_class, scaler) else []
    if bf16:
        held = _held(optimizers)
        trained = (p for p in model.parameters() if not optimizers or id(p) in held)
        chosen = chosen + [p for p in trained if _is_trainable_half(p, torch.bfloat16)]

    warnings = []
    own = {id(parameter) for parameter in model.parameters()}
    outside = [p for key, p in _held(needy).items() if key not in own and _is_trainable_half(p)]
    if outside:
        seen = f"The optimizer holds {len(outside)} fp16 tensors that are not in the model."
        done = "They stay fp16: call float() on the module that owns them."
        warnings.append(Finding("precision", "warning", seen, done, "precision", "outside"))
    recast = {id(module._parameters.get("bias")) for module in model.modules() if _recasts(module)}
    if any(id(parameter) in recast for parameter in chosen):
        chosen = [parameter for parameter in chosen if id(parameter) not in recast]
        seen = "Trainable biases of bitsandbytes layers stay fp16: those layers cast them back."
        done = "Freeze them, or compute in bf16."
        if not any(id(parameter) in recast for parameter in half):
            seen, done = seen.replace("fp16", "bf16"), "Small updates to them are lost."
        warnings.append(Finding("precision", "warning", seen, done, "precision", "biases"))
    if chosen or warnings:
        return Choice(chosen, warnings)
    if not half:
        return Choice([], [not_needed("No trainable parameter is fp16.")])
    if optimizers and not _held(optimizers).keys() & {id(parameter) for parameter in half}:
        return Choice([], [not_needed("No optimizer holds the fp16 parameters.")])
    return Choice([], [not_needed("SGD with no gradient scaler can train fp16 parameters.")])


def obstacle(model: nn.Module, choice: Choice) -> Finding | None:
    """Return a warning if a wrapper has already laid out these parameters by their dtype."""
    for module in model.modules():
        if any(kind.__name__ in _FSDP_CLASSES for kind in type(module).__mro__):
            return left_to_sharding(choice, "fsdp")
    if any(hasattr(parameter, "ds_id") for parameter in choice.parameters):
        return left_to_sharding(choice, "deepspeed")
    for parameter in choice.parameters:
        if type(parameter.data) is not torch.Tensor:
            kind = type(parameter.data).__name__
            return left(choice, f"Some are of the class {kind}.", "Load the model in fp32.")
    return left_to_ddp(choice) if _inside_ddp(choice.parameters) else None


def is_quantised(module: nn.Module) -> bool:
    """Whether the module itself holds a packed weight matrix."""
    return any(
        _is_packed(tensor) or (tensor.ndim == 2 and tensor.dtype in _PACKED)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def innermost(optimizer: Any) -> Any:
    """Return the optimizer under a trainer's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer


def not_needed(seen: str) -> Finding:
    return Finding("precision", "not_needed", seen, setting="precision")


def left_to_sharding(choice: Choice, sharding: str) -> Finding:
    owner = "FSDP" if sharding == "fsdp" else "DeepSpeed"
    advice = "If training fails, load the model in fp32 and use its mixed precision."
    return left(choice, f"{owner} manages the master weights.", advice)


def left_to_ddp(choice: Choice) -> Finding:
    reason = "DDP already wraps them, and a new dtype would stop their synchronisation."
    return left(choice, reason, "Apply fixkit before wrapping the model.")


def left_in_eval_mode(choice: Choice) -> Finding:
    reason = "The model is in eval mode, so it may be a teacher."
    return left(choice, reason, "To train it, call model.train() before fixkit.apply.")


def half_only_kernels(model: nn.Module, autocast: torch.dtype | None) -> list[Finding]:
    """Warn if an upcast model would feed fp32 to an attention kernel that takes none."""
    kernel = str(getattr(getattr(model, "config", None), "_attn_implementation", ""))
    if autocast is not None or "flash" not in kernel:
        return []
    seen = f"The attention kernel {kernel} takes no fp32 input."
    return [Finding("precision", "warning", seen, "Run it under autocast.", "precision", "kernel")]


def left(choice: Choice, reason: str, advice: str) -> Finding:
    seen = f"{choice} stay {choice.kind}. {reason}"
    return Finding("precision", "warning", seen, advice, choice.setting, LEFT)


def short(dtype: torch.dtype) -> str:
    return _SHORT.get(dtype, str(dtype).removeprefix("torch."))


def _needs_fp32(optimizer_class: type | None, scaler: bool | None) -> bool:
    return scaler is not False or optimizer_class is not torch.optim.SGD


def _is_trainable_half(parameter: torch.Tensor, dtype: torch.dtype = torch.float16) -> bool:
    return parameter.requires_grad and parameter.dtype == dtype and not _is_packed(parameter)


def _is_packed(parameter: torch.Tensor) -> bool:
    # bitsandbytes can store packed bits in an fp16 tensor, and packs only on the move to a device.
    return hasattr(parameter, "quant_state") or hasattr(parameter, "has_fp16_weights")


def _recasts(module: nn.Module) -> bool:
    """Whether the layer overwrites its bias with a copy in its own dtype at every call."""
    return any(_is_packed(parameter) for parameter in module.parameters(recurse=False))


def _held(optimizers: Sequence[torch.optim.Optimizer]) -> dict[int, torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _inside_ddp(parameters: Sequence[nn.Parameter]) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    # DDP leaves no mark on the module that it wraps, so look for the wrapper itself.
    gc.collect()
    wanted = {id(parameter) for parameter in parameters}
    return any(
        id(parameter) in wanted
        for found in gc.get_objects()
        if issubclass(type(found), nn.parallel.DistributedDataParallel)
        and hasattr(found, "reducer")
        for parameter in found.parameters()
    )
