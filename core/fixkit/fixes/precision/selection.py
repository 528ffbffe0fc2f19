"""Selects the trainable 16-bit parameters that need fp32."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.optimizers import optimizer_params, unwrap_optimizer
from fixkit.common.tensors import is_bnb_quantized
from fixkit.fixes.precision.mixed_dtype import HALF_DTYPES, dtype_name
from fixkit.fixes.precision.need import BF16_REQUEST, Need, Scaling, bf16_need, need_of
from fixkit.report.finding import Finding


@dataclass(frozen=True)
class Selection:
    """The parameters to upcast.

    Attributes:
        parameters: The trainable ones.
        findings: Why there are none, or warnings about those that cannot be upcast.
        need: The strongest of the reasons to upcast them.
        frozen: Parameters that are not trained, but must have the dtype of those that are.
    """

    parameters: list[nn.Parameter]
    findings: list[Finding]
    need: Need = BF16_REQUEST
    frozen: list[nn.Parameter] = field(default_factory=list)

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that the parameters have now."""
        return tuple(d for d in HALF_DTYPES if any(p.dtype == d for p in self.parameters))

    @property
    def dtype_names(self) -> str:
        """The same dtypes, for a message."""
        return " or ".join(map(dtype_name, self.dtypes))

    @property
    def setting(self) -> str:
        """The config key that asks for this upcast."""
        return "precision.bf16_updates" if self.need is BF16_REQUEST else "precision"

    def change(self) -> Finding:
        """Return the finding that the upcast gets, but for what it has done."""
        seen = f"{self} are {self.dtype_names}, {self.need.cause}."
        return Finding("precision", "fixed", seen, setting=self.setting, effect=self.need.effect)

    def __str__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters)
        return f"{count:,} trainable parameters"


def select(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    scaling: Scaling,
    *,
    planned: tuple[type | None, Mapping[str, Any]] = (None, {}),
    forced: bool = False,
    companions: Sequence[nn.Module] = (),
) -> Selection:
    """Select the fp16 parameters that a gradient scaler or an optimizer's state needs in fp32.

    Args:
        model: The model.
        optimizers: Those that exist.
        scaling: The run's scaler.
        planned: If none exists, the class and the options of the one that the trainer will build.
        forced: Whether to select those too that would train as they are.
        companions: The run's other models, whose parameters the optimizers may hold.
    """
    fp16 = [p for p in model.parameters() if _is_trainable(p, torch.float16)]
    groups = [
        (type(optimizer), group, [p for p in group["params"] if _is_trainable(p, torch.float16)])
        for optimizer in map(unwrap_optimizer, optimizers)
        for group in optimizer.param_groups
    ]
    fallback = Need("changed_result", "and precision.upcast is set") if forced else None
    needs = [
        (need, parameters)
        for kind, options, parameters in (groups if optimizers else [(*planned, fp16)])
        if parameters and (need := need_of(kind, options, scaling) or fallback)
    ]
    need_fp32 = [parameter for _, parameters in needs for parameter in parameters]
    wanted = set(map(id, need_fp32))
    selected = [parameter for parameter in fp16 if id(parameter) in wanted]
    selected, warnings = _without_bnb_biases(model, selected)
    warnings += _check_outside([model, *companions], need_fp32)
    if selected or warnings:
        return Selection(selected, warnings, max((need for need, _ in needs), key=_strength))
    if not fp16:
        return Selection([], [not_needed("No trainable parameter is fp16.", "no fp16")])
    if optimizers and set(map(id, optimizer_params(optimizers))).isdisjoint(map(id, fp16)):
        return Selection([], [not_needed("No optimizer holds the fp16 parameters.", "not held")])
    seen = "There is no gradient scaler, and the optimizer is not known to fail on fp16 weights."
    return Selection([], [not_needed(seen, "sgd")])


def select_scaled_bf16(
    model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device | None
) -> Selection | None:
    """Select the trained bf16 parameters if a scaler on ``device``, or on theirs, refuses them."""
    selection = select_bf16(model, optimizers)
    need = bf16_need(device or selection.parameters[0].device) if selection.parameters else None
    return None if need is None else dataclasses.replace(selection, need=need)


def select_bf16(model: nn.Module, optimizers: Sequence[Optimizer]) -> Selection:
    """Select the bf16 parameters that are trained."""
    held = set(map(id, optimizer_params(optimizers)))
    trained = (p for p in model.parameters() if not optimizers or id(p) in held)
    bf16 = [parameter for parameter in trained if _is_trainable(parameter, torch.bfloat16)]
    return Selection(*_without_bnb_biases(model, bf16))


def not_needed(seen: str, topic: str) -> Finding:
    """Return the finding that there is nothing to upcast."""
    return Finding("precision", "not_needed", seen, setting="precision", topic=topic)


def _strength(need: Need) -> tuple[bool, ...]:
    return need.effect == "rescued", need.proof == "certain", need.proof == "unseen"


def _is_trainable(parameter: Tensor, dtype: torch.dtype) -> bool:
    return parameter.requires_grad and parameter.dtype == dtype and not is_bnb_quantized(parameter)


def _check_outside(models: Sequence[nn.Module], need_fp32: Sequence[Tensor]) -> list[Finding]:
    own = {id(parameter) for model in models for parameter in model.parameters()}
    outside = [parameter for parameter in need_fp32 if id(parameter) not in own]
    if not outside:
        return []
    seen = f"The optimizer holds {len(outside)} fp16 tensors that are not in the model."
    done = "They stay fp16: call float() on the module that owns them."
    return [Finding("precision", "warning", seen, done, "precision", "outside")]


def _without_bnb_biases(
    model: nn.Module, selected: list[nn.Parameter]
) -> tuple[list[nn.Parameter], list[Finding]]:
    """A bitsandbytes layer overwrites its bias with a copy in its own dtype at every call."""
    biases = {
        id(module._parameters.get("bias"))
        for module in model.modules()
        if any(map(is_bnb_quantized, module.parameters(recurse=False)))
    }
    rest = [parameter for parameter in selected if id(parameter) not in biases]
    if len(rest) == len(selected):
        return rest, []
    dtype = dtype_name(selected[0].dtype)
    seen = f"Trainable biases of bitsandbytes layers stay {dtype}: those layers cast them back."
    done = "Freeze them, or compute in bf16." if dtype == "fp16" else "Small updates are lost."
    return rest, [Finding("precision", "warning", seen, done, "precision", "biases")]
