"""Selects the trainable 16-bit parameters that need fp32, and upcasts them in place."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.distributed import is_initialized
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.optimizers import optimizer_params, unwrap_optimizer
from fixkit.common.tensors import is_bnb_quantized, is_zero3
from fixkit.common.text import format_bytes
from fixkit.errors import FixkitError
from fixkit.fixes.precision.buffers import plan_buffers
from fixkit.fixes.precision.mixed_dtype import HALF_DTYPES, dtype_name, install_cast_hooks
from fixkit.report.finding import Finding

SKIPPED_TOPIC = "left in fp16"
"""The topic of every warning that the upcast was skipped."""


@dataclass(frozen=True)
class Selection:
    """The parameters to upcast.

    Attributes:
        parameters: The trainable ones.
        findings: Why there are none, or warnings about those that cannot be upcast.
        frozen: Parameters that are not trained, but must have the dtype of those that are.
    """

    parameters: list[nn.Parameter]
    findings: list[Finding]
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
        return "precision" if torch.float16 in self.dtypes else "precision.bf16_updates"

    def __str__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters)
        return f"{count:,} trainable parameters"


def upcast_trainable(
    model: nn.Module,
    *,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    exact_buffers: bool = True,
) -> list[Finding]:
    """Make the fp16 parameters that require a gradient fp32, keeping their identity and ties.

    Frozen and quantised parameters stay as they are, and the model still runs.

    Args:
        model: The model, in train or eval mode, before DDP or FSDP wraps it.
        optimizers: Optimizers that already exist. If any is given, only the parameters that they
            hold change, along with their state.
        exact_buffers: Whether to recompute the buffers that ``half()`` rounded.

    Returns:
        What was seen and done.

    Raises:
        FixkitError: If the fp32 copies do not fit in memory. The model is then unchanged.
    """
    if isinstance(optimizers, Optimizer):
        optimizers = [optimizers]
    selection = select(model, optimizers, optimizer_class=None, scaler=None)
    if not selection.parameters:
        return selection.findings
    return upcast_selection(model, selection, optimizers, exact_buffers=exact_buffers)


def select(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    optimizer_class: type | None,
    scaler: bool | None,
    *,
    bf16: bool = False,
) -> Selection:
    """Select the fp16 parameters that a gradient scaler or an optimizer's state needs in fp32.

    With ``bf16``, also select the bf16 parameters that are trained.
    """
    fp16 = [p for p in model.parameters() if _is_trainable(p, torch.float16)]
    held = set(map(id, optimizer_params(optimizers)))
    need_fp32 = optimizer_params(
        each for each in optimizers if _needs_fp32(type(unwrap_optimizer(each)), scaler)
    )
    if optimizers:
        wanted = set(map(id, need_fp32))
        selected = [parameter for parameter in fp16 if id(parameter) in wanted]
    else:
        selected = fp16 if _needs_fp32(optimizer_class, scaler) else []
    if bf16:
        trained = (p for p in model.parameters() if not optimizers or id(p) in held)
        selected = selected + [p for p in trained if _is_trainable(p, torch.bfloat16)]

    warnings = _check_outside_model(model, need_fp32)
    bnb_biases = _bnb_bias_ids(model)
    if any(id(parameter) in bnb_biases for parameter in selected):
        selected = [parameter for parameter in selected if id(parameter) not in bnb_biases]
        warnings.append(_bnb_bias_warning(is_fp16=any(id(p) in bnb_biases for p in fp16)))
    if selected or warnings:
        return Selection(selected, warnings)
    if not fp16:
        return Selection([], [not_needed("No trainable parameter is fp16.", "no fp16")])
    if optimizers and held.isdisjoint(map(id, fp16)):
        return Selection([], [not_needed("No optimizer holds the fp16 parameters.", "not held")])
    seen = "SGD with no gradient scaler can train fp16 parameters."
    return Selection([], [not_needed(seen, "sgd")])


def upcast_selection(
    model: nn.Module,
    selection: Selection,
    optimizers: Sequence[Optimizer],
    *,
    exact_buffers: bool,
    cast_hooks: bool = True,
) -> list[Finding]:
    """Upcast the selected parameters, with their gradients, optimizer state and buffers."""
    if (warning := _unsupported_warning(model, selection)) is not None:
        return [warning, *selection.findings]

    # Distinct parameters on the same memory are tied too, so they change together.
    views = {_view_key(parameter) for parameter in (*selection.parameters, *selection.frozen)}
    parameters = [parameter for parameter in model.parameters() if _view_key(parameter) in views]
    old_dtypes, old_names, setting = selection.dtypes, selection.dtype_names, selection.setting
    added_bytes = _cast_all_to_fp32([*parameters, *_grads_and_state(parameters, optimizers)])

    buffers = plan_buffers(model, parameters, old_dtypes, exact=exact_buffers)
    added_bytes += buffers.apply()
    if cast_hooks:
        install_cast_hooks(model)

    done = f"They are fp32 now, for {format_bytes(added_bytes)} more."
    if selection.frozen:
        count = sum(parameter.numel() for parameter in selection.frozen)
        done += f" That includes {count:,} frozen ones, as FSDP needs one dtype in each unit."
    if buffers.recomputed:
        done += f" Recomputed in fp32: {', '.join(buffers.recomputed)}."
    findings = [Finding("precision", "fixed", f"{selection} were {old_names}.", done, setting)]
    if buffers.rounded:
        seen = f"Rounded to {old_names}, and could not be recomputed: {', '.join(buffers.rounded)}."
        advice = "They keep their rounded values. To avoid that, load the model in fp32."
        findings.append(Finding("precision", "warning", seen, advice, "precision.exact_buffers"))
    return findings + selection.findings


def not_needed(seen: str, topic: str) -> Finding:
    """Return the finding that there is nothing to upcast."""
    return Finding("precision", "not_needed", seen, setting="precision", topic=topic)


def skipped(selection: Selection, reason: str, advice: str) -> Finding:
    """Return the warning that the selected parameters keep their dtype."""
    seen = f"{selection} stay {selection.dtype_names}. {reason}"
    return Finding("precision", "warning", seen, advice, selection.setting, SKIPPED_TOPIC)


def skipped_when_sharded(selection: Selection, sharding: str) -> Finding:
    """Return that warning for a model under FSDP or DeepSpeed."""
    owner = "FSDP" if sharding == "fsdp" else "DeepSpeed"
    advice = "If training fails, load the model in fp32 and use its mixed precision."
    return skipped(selection, f"{owner} manages the master weights.", advice)


def skipped_under_ddp(selection: Selection) -> Finding:
    """Return that warning for a model that DDP has wrapped."""
    reason = "DDP already wraps them, and would stop averaging their gradients in a new dtype."
    return skipped(selection, reason, "Apply fixkit before wrapping the model.")


def check_attention_kernel(model: nn.Module, autocast: torch.dtype | None) -> list[Finding]:
    """Warn if an upcast model would feed fp32 to FlashAttention, which takes only 16 bits."""
    kernel = str(getattr(getattr(model, "config", None), "_attn_implementation", ""))
    if autocast is not None or "flash" not in kernel:
        return []
    seen = f"The attention kernel {kernel} takes no fp32 input."
    return [Finding("precision", "warning", seen, "Run it under autocast.", "precision", "kernel")]


def _needs_fp32(optimizer_class: type | None, scaler: bool | None) -> bool:
    return scaler is not False or optimizer_class is not torch.optim.SGD


def _is_trainable(parameter: Tensor, dtype: torch.dtype) -> bool:
    return parameter.requires_grad and parameter.dtype == dtype and not is_bnb_quantized(parameter)


def _check_outside_model(model: nn.Module, need_fp32: Sequence[Tensor]) -> list[Finding]:
    own = set(map(id, model.parameters()))
    outside = [p for p in need_fp32 if id(p) not in own and _is_trainable(p, torch.float16)]
    if not outside:
        return []
    seen = f"The optimizer holds {len(outside)} fp16 tensors that are not in the model."
    done = "They stay fp16: call float() on the module that owns them."
    return [Finding("precision", "warning", seen, done, "precision", "outside")]


def _bnb_bias_ids(model: nn.Module) -> set[int]:
    """A bitsandbytes layer overwrites its bias with a copy in its own dtype at every call."""
    return {
        id(module._parameters.get("bias"))
        for module in model.modules()
        if any(map(is_bnb_quantized, module.parameters(recurse=False)))
    }


def _bnb_bias_warning(*, is_fp16: bool) -> Finding:
    dtype = "fp16" if is_fp16 else "bf16"
    seen = f"Trainable biases of bitsandbytes layers stay {dtype}: those layers cast them back."
    done = "Freeze them, or compute in bf16." if is_fp16 else "Small updates to them are lost."
    return Finding("precision", "warning", seen, done, "precision", "biases")


def _unsupported_warning(model: nn.Module, selection: Selection) -> Finding | None:
    """Return a warning if a wrapper or a tensor subclass depends on the parameters' dtype."""
    if any(map(is_fsdp_managed, model.modules())):
        return skipped_when_sharded(selection, "fsdp")
    if any(map(is_zero3, selection.parameters)):
        return skipped_when_sharded(selection, "deepspeed")
    for parameter in selection.parameters:
        if type(parameter.data) is not Tensor:
            reason = f"Some are of the class {type(parameter.data).__name__}."
            return skipped(selection, reason, "Load the model in fp32.")
    return skipped_under_ddp(selection) if _is_wrapped_by_ddp(selection.parameters) else None


def _is_wrapped_by_ddp(parameters: Sequence[nn.Parameter]) -> bool:
    if not is_initialized():
        return False
    # DDP leaves no mark on the module that it wraps, so look for the wrapper itself.
    gc.collect()
    wanted = set(map(id, parameters))
    return any(
        id(parameter) in wanted
        for found in gc.get_objects()
        if issubclass(type(found), nn.parallel.DistributedDataParallel)
        and hasattr(found, "reducer")
        for parameter in found.parameters()
    )


def _grads_and_state(
    parameters: Sequence[nn.Parameter], optimizers: Sequence[Optimizer]
) -> Iterator[Tensor]:
    """Yield the gradients and optimizer state, which must have their parameter's dtype."""
    for parameter in parameters:
        values = [parameter.grad]
        for optimizer in optimizers:
            values += unwrap_optimizer(optimizer).state.get(parameter, {}).values()
        for value in values:
            if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                yield value


def _cast_all_to_fp32(tensors: Sequence[Tensor]) -> int:
    """Make all of these 16-bit tensors fp32, or roll back. Return the bytes added."""
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(_view_key(tensor), []).append(tensor)
    added_bytes = sum(2 * group[0].numel() for group in groups.values())
    dtypes = [group[0].dtype for group in groups.values()]
    try:
        for group in groups.values():
            _cast_tied(group, torch.float32)
    except RuntimeError as error:
        for group, dtype in zip(groups.values(), dtypes, strict=True):
            _cast_tied(group, dtype)  # Exact: the values came from that dtype.
        advice = "load the model in bf16"
        if torch.float16 not in dtypes:
            advice = "set precision.bf16_updates to stochastic"
        raise FixkitError(
            f"Making the trainable parameters fp32 takes {format_bytes(added_bytes)} more, and "
            f"failed: {str(error).splitlines()[0]} Train fewer parameters, or {advice}."
        ) from error
    return added_bytes


def _cast_tied(group: Sequence[Tensor], dtype: torch.dtype) -> None:
    data = group[0].data.to(dtype)
    for tensor in group:
        tensor.data = data


def _view_key(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory."""
    if type(tensor.data) is not Tensor or tensor.is_sparse or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
