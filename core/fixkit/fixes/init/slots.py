"""The places where a model holds tensors, and how to give those tensors memory."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from fixkit.common.modules import is_offloaded
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards


@dataclass(frozen=True)
class Slot:
    """One name under which a module holds a tensor. A tied tensor has several.

    A ``transient`` is a non-persistent buffer, and an ``attribute`` is a bare tensor on the meta
    device. No state dict holds either. ``name`` leaves out wrappers. ``flat`` is set for a
    parameter that FSDP1 has taken over.
    """

    name: str
    module: nn.Module
    attr: str
    kind: Literal["parameter", "buffer", "transient", "attribute"]
    flat: shards.Flat | None = field(default=None, compare=False)

    @property
    def saved(self) -> bool:
        """Whether a state dict holds this tensor."""
        return self.kind in ("parameter", "buffer")

    @property
    def tensor(self) -> torch.Tensor:
        """The tensor that is there now. Under FSDP1, this rank's stretch of it."""
        return self._table()[self.attr] if self.flat is None else self.flat.local

    @property
    def identity(self) -> Hashable:
        """Equal for the slots that hold one and the same tensor."""
        return id(self.tensor) if self.flat is None else (id(self.flat.merged), self.flat.index)

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor, over all ranks."""
        return self.tensor.shape if self.flat is None else self.flat.shape

    @property
    def whole(self) -> bool:
        """Whether the tensor is an ordinary one, neither sharded nor quantised."""
        return self.flat is None and is_plain(self.tensor)

    @property
    def loadable(self) -> bool:
        """Whether ``local`` holds the values of ``part`` as they are."""
        sharded = self.flat is not None or shards.is_dtensor(self.tensor)
        return is_plain(self.local if sharded else self.tensor)

    @property
    def local(self) -> torch.Tensor:
        """The memory that this rank has for the tensor."""
        return shards.local_of(self.tensor)

    @property
    def part(self) -> shards.Part:
        """Which of the tensor's values that memory holds."""
        return self.flat.part(self.name) if self.flat else shards.part_of(self.tensor, self.name)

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
    flats = shards.flats_in(model) if recurse else {}
    for path, module in model.named_modules(remove_duplicate=False) if recurse else [("", model)]:
        prefix = shards.plain_name(f"{path}." if path else "")
        taken = flats.get(module, {})
        found += [Slot(prefix + attr, module, attr, "parameter", f) for attr, f in taken.items()]
        for attr, parameter in module._parameters.items():
            merged = attr in taken or (attr == shards.FLAT_PARAMETER and bool(flats))
            if parameter is not None and not merged:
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
    groups: dict[Hashable, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(slot.identity, []).append(slot)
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


def obstacle(model: nn.Module) -> str | None:
    """Say why values cannot simply be written into ``model``, if that is so."""
    for module in model.modules():
        kind = type(module)
        if is_offloaded(module):
            return "its weights are offloaded by accelerate"
        if vars(module).get("hf_quantizer") or kind.__module__.startswith("torch.ao.nn.quantized"):
            return "it is quantised"
    for slot in slots_of(model):
        if hasattr(slot.tensor, "ds_id"):
            return "it is sharded by DeepSpeed ZeRO-3"
        if hasattr(slot.tensor, "_fsdp_flattened") or slot.attr == shards.FLAT_PARAMETER:
            return "it is sharded by an FSDP wrapper around it, which is the module to pass"
        if not slot.loadable:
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
    if parameter.is_meta == values.is_meta and not shards.is_dtensor(parameter):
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
