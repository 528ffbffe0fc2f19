"""Upcasts parameters in place, or says why it cannot."""

import dataclasses
import gc
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.distributed import is_initialized
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.optimizers import unwrap_optimizer
from fixkit.common.tensors import is_zero3
from fixkit.common.text import format_bytes
from fixkit.errors import FixkitError
from fixkit.faults import no_safety_net, safety_net
from fixkit.fixes.precision.buffers import plan_buffers
from fixkit.fixes.precision.mixed_dtype import install_cast_hooks
from fixkit.fixes.precision.need import Scaling
from fixkit.fixes.precision.selection import Selection, not_needed, select
from fixkit.report.finding import Finding

SKIPPED_TOPIC = "left in fp16"
"""The topic of every warning that the upcast was skipped."""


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
    selection = select(model, optimizers, Scaling())
    if not selection.parameters:
        return selection.findings
    return upcast_selection(model, selection, optimizers, exact_buffers=exact_buffers)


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
    old_dtypes, change = selection.dtypes, selection.change()
    faults: list[Finding] = []
    with no_safety_net():  # A model that is half upcast does not run.
        added_bytes = _cast_all_to_fp32([*parameters, *_grads_and_state(parameters, optimizers)])
        with safety_net(faults.append, "precision", "recomputed buffers") as attempt:
            buffers = plan_buffers(model, parameters, old_dtypes, exact=exact_buffers)
        if attempt.failed:
            buffers = plan_buffers(model, parameters, old_dtypes, exact=False)
        added_bytes += buffers.apply()
        if cast_hooks:
            install_cast_hooks(model)

    done = f"They were made fp32, for {format_bytes(added_bytes)} more."
    if selection.frozen:
        count = sum(parameter.numel() for parameter in selection.frozen)
        done += f" That includes {count:,} frozen ones, as FSDP needs one dtype in each unit."
    if buffers.recomputed:
        done += f" Recomputed in fp32: {', '.join(buffers.recomputed)}."
    if buffers.rounded:
        done += f" Still rounded, as they could not be recomputed: {', '.join(buffers.rounded)}."
    return [dataclasses.replace(change, done=done), *faults, *selection.findings]


def skipped(selection: Selection, reason: str, advice: str) -> Finding:
    """Return the warning that the selected parameters keep their dtype."""
    seen = f"{selection} stay {selection.dtype_names}. {reason}"
    return Finding("precision", "warning", seen, advice, selection.setting, SKIPPED_TOPIC)


def skipped_under_fsdp(selection: Selection) -> Finding:
    """Return that warning for a model that FSDP has wrapped."""
    advice = "If training fails, load the model in fp32 and use its mixed precision."
    return skipped(selection, "FSDP manages the master weights.", advice)


def left_to_deepspeed() -> Finding:
    """Return the finding for a model under DeepSpeed."""
    return not_needed("DeepSpeed keeps its own master weights.", "deepspeed")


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


def _unsupported_warning(model: nn.Module, selection: Selection) -> Finding | None:
    """Return a warning if a wrapper or a tensor subclass depends on the parameters' dtype."""
    if any(map(is_fsdp_managed, model.modules())):
        return skipped_under_fsdp(selection)
    if any(map(is_zero3, selection.parameters)):
        return left_to_deepspeed()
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
            advice = "keep bf16, with no gradient scaler and precision.bf16_updates: stochastic"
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
