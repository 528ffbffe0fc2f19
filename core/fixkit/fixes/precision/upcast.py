"""Turns trainable 16-bit parameters into fp32, in place."""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.precision import policy
from fixkit.fixes.precision.buffers import plan_buffers
from fixkit.fixes.precision.hooks import keep_running
from fixkit.report.finding import Finding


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
    if isinstance(optimizers, torch.optim.Optimizer):
        optimizers = [optimizers]
    choice = policy.choose(model, optimizers, optimizer_class=None, scaler=None)
    if not choice.parameters:
        return choice.findings
    return carry_out(model, choice, optimizers, exact_buffers=exact_buffers)


def carry_out(
    model: nn.Module,
    choice: policy.Choice,
    optimizers: Sequence[torch.optim.Optimizer],
    *,
    exact_buffers: bool,
    hooks: bool = True,
) -> list[Finding]:
    """Upcast the chosen parameters, unless a wrapper forbids it."""
    if (warning := policy.obstacle(model, choice)) is not None:
        return [warning, *choice.findings]

    # Distinct parameters on the same memory are tied too, so they change together.
    places = {_place(parameter) for parameter in (*choice.parameters, *choice.frozen)}
    dtypes, kind, setting = choice.dtypes, choice.kind, choice.setting
    parameters = [parameter for parameter in model.parameters() if _place(parameter) in places]
    cost = _widen([*parameters, *_companions(parameters, optimizers)])

    buffers = plan_buffers(model, parameters, dtypes, exact=exact_buffers)
    cost += buffers.apply()
    if hooks:
        keep_running(model)

    done = f"They are fp32 now, for {_size(cost)} more."
    if choice.frozen:
        count = sum(parameter.numel() for parameter in choice.frozen)
        done += f" That includes {count:,} frozen ones, as FSDP needs one dtype in each unit."
    if buffers.rebuilt:
        done += f" Recomputed in fp32: {', '.join(buffers.rebuilt)}."
    findings = [Finding("precision", "fixed", f"{choice} were {kind}.", done, setting)]
    if buffers.rounded:
        seen = f"Rounded to {kind}, and could not be recomputed: {', '.join(buffers.rounded)}."
        advice = "They keep their rounded values. To avoid that, load the model in fp32."
        findings.append(Finding("precision", "warning", seen, advice, "precision.exact_buffers"))
    return findings + choice.findings


def _companions(
    parameters: Sequence[nn.Parameter], optimizers: Sequence[torch.optim.Optimizer]
) -> Iterator[torch.Tensor]:
    """Yield the gradients and optimizer state, which must have their parameter's dtype."""
    for parameter in parameters:
        values = [parameter.grad]
        for optimizer in optimizers:
            values += policy.innermost(optimizer).state.get(parameter, {}).values()
        for value in values:
            if isinstance(value, torch.Tensor) and value.dtype == parameter.dtype:
                yield value


def _widen(tensors: Sequence[torch.Tensor]) -> int:
    """Make all of these 16-bit tensors fp32, or none. Return the bytes added."""
    groups: dict[Hashable, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(_place(tensor), []).append(tensor)
    cost = sum(2 * group[0].numel() for group in groups.values())
    dtypes = [group[0].dtype for group in groups.values()]
    try:
        for group in groups.values():
            _recast(group, torch.float32)
    except RuntimeError as error:
        for group, dtype in zip(groups.values(), dtypes, strict=True):
            _recast(group, dtype)  # Exact: the values came from that dtype.
        way_out = "load the model in bf16"
        if torch.float16 not in dtypes:
            way_out = "set precision.bf16_updates to stochastic"
        raise FixkitError(
            f"Making the trainable parameters fp32 takes {_size(cost)} more, and failed: "
            f"{str(error).splitlines()[0]} Train fewer parameters, or {way_out}."
        ) from error
    return cost


def _recast(group: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
    data = group[0].data.to(dtype)
    for tensor in group:
        tensor.data = data


def _place(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory."""
    if type(tensor.data) is not torch.Tensor or tensor.is_sparse or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count} bytes"
