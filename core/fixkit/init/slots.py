"""The places where a model holds tensors, and how to give those tensors memory."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from fixkit.errors import FixkitError


@dataclass(frozen=True)
class Slot:
    """One name under which a module holds a tensor. A tied tensor has several.

    A ``transient`` is a non-persistent buffer, and an ``attribute`` is a bare tensor on the meta
    device. No state dict holds either.
    """

    name: str
    module: nn.Module
    attr: str
    kind: Literal["parameter", "buffer", "transient", "attribute"]

    @property
    def saved(self) -> bool:
        """Whether a state dict holds this tensor."""
        return self.kind in ("parameter", "buffer")

    @property
    def tensor(self) -> torch.Tensor:
        """The tensor that is there now."""
        return self._table()[self.attr]

    def put(self, tensor: torch.Tensor) -> None:
        """Hold another tensor, past any patch of ``register_parameter``."""
        self._table()[self.attr] = tensor

    def _table(self) -> dict[str, torch.Tensor]:
        own = vars(self.module)
        table: dict[str, torch.Tensor] = (
            own
            if self.kind == "attribute"
            else own["_parameters" if self.kind == "parameter" else "_buffers"]
        )
        return table


def slots_of(model: nn.Module, recurse: bool = True) -> list[Slot]:
    """Return every slot of ``model``, under each of its names."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False) if recurse else [("", model)]:
        prefix = f"{path}." if path else ""
        for attr, parameter in module._parameters.items():
            if parameter is not None:
                found.append(Slot(prefix + attr, module, attr, "parameter"))
        for attr, buffer in module._buffers.items():
            if buffer is not None:
                saved = attr not in module._non_persistent_buffers_set
                found.append(Slot(prefix + attr, module, attr, "buffer" if saved else "transient"))
        for attr, value in vars(module).items():
            # One with a history, such as weight_norm's weight, is computed anew in each forward.
            if isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None:
                found.append(Slot(prefix + attr, module, attr, "attribute"))
    return found


def by_tensor(slots: Iterable[Slot]) -> list[list[Slot]]:
    """Group the slots that hold one and the same tensor."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is dense and whole, so that its shape and values mean what they say."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and not any(hasattr(tensor, mark) for mark in ("ds_id", "_fsdp_flattened"))
    )


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for two tensors if they are the same view of the same memory."""
    if tensor.is_meta or not is_plain(tensor) or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def is_offloaded(module: nn.Module) -> bool:
    """Whether an accelerate hook brings this module's weights in for each forward pass."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(one, "offload", False) for one in getattr(hook, "hooks", [hook]))


def obstacle(model: nn.Module) -> str | None:
    """Say why whole tensors cannot simply be written into ``model``, if that is so."""
    for module in model.modules():
        kind = type(module)
        if is_offloaded(module):
            return "its weights are offloaded by accelerate"
        if hasattr(kind, "_get_fsdp_state") or kind.__name__ == "FullyShardedDataParallel":
            return "it is sharded by FSDP"
        if vars(module).get("hf_quantizer") or kind.__module__.startswith("torch.ao.nn.quantized"):
            return "it is quantised"
    for slot in slots_of(model):
        if not is_plain(slot.tensor):
            return f"{slot.name} ({type(slot.tensor).__name__}) is sharded, quantised or lazy"
    return None


def home_device(slots: Iterable[Slot]) -> torch.device:
    """Return the one device of the parameters that have memory, else torch's default or the CPU."""
    devices = {s.tensor.device for s in slots if s.kind == "parameter" and not s.tensor.is_meta}
    if len(devices) == 1:
        return devices.pop()
    default = torch.empty(0).device
    return torch.device("cpu") if default.type == "meta" else default


def exchange(group: Sequence[Slot], values: torch.Tensor) -> torch.Tensor:
    """Make ``values`` the content of the tensor that ``group`` holds, and return the old content.

    A parameter stays the same object, so optimizers, hooks and ties outside ``group`` still hold.
    """
    tensor = group[0].tensor
    if isinstance(tensor, nn.Parameter):
        return refill(tensor, values, group[0].name)
    for slot in group:
        slot.put(values)
    return tensor


def refill(parameter: nn.Parameter, values: torch.Tensor, name: str) -> torch.Tensor:
    """Make ``values`` the content of ``parameter``, and return the old content."""
    if parameter.is_meta == values.is_meta:
        old, parameter.data = parameter.data, values
        return old
    other = nn.Parameter(values, parameter.requires_grad)
    other.__dict__ = parameter.__dict__
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    try:
        torch.utils.swap_tensors(parameter, other)
    except RuntimeError as error:
        raise FixkitError(
            f"{name} cannot leave the meta device while something else refers to it, such as a "
            "view, the output of a forward pass or a compiled graph. Load the weights first."
        ) from error
    # Assigning the hooks again attaches them to the new content.
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]
    return other.detach()
