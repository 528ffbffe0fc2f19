"""References to a model's parameters and buffers by name, and how to replace them in place."""

import difflib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from fixkit.common.lazy_tensor import LazyTensor, ShardRegion
from fixkit.common.modules import is_offloaded, unwrapped_name
from fixkit.common.tensors import is_dtensor, is_fsdp1_flat, is_plain, is_zero3
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards


@dataclass(frozen=True)
class TensorRef:
    """One name under which a module holds a tensor. A tied tensor has several.

    Attributes:
        name: The dotted name, without wrappers.
        module: The module that holds it.
        attr: Its name in that module.
        kind: An ``attribute`` is an unregistered tensor on the meta device.
        flat: Set for a parameter that FSDP1 has flattened.
    """

    name: str
    module: nn.Module
    attr: str
    kind: Literal["parameter", "buffer", "non_persistent", "attribute"]
    flat: shards.FlatParamView | None = field(default=None, compare=False)

    @property
    def persistent(self) -> bool:
        """Whether a state dict holds this tensor."""
        return self.kind in ("parameter", "buffer")

    @property
    def is_matrix(self) -> bool:
        """Whether this is a parameter that starts random, unlike a bias or a norm's scale."""
        return self.kind == "parameter" and len(self.shape) > 1

    @property
    def tensor(self) -> torch.Tensor:
        """The tensor that is there now. Under FSDP1, this rank's slice of it."""
        return self._table()[self.attr] if self.flat is None else self.flat.local

    @property
    def identity(self) -> Hashable:
        """Equal for the references to one and the same tensor."""
        return id(self.tensor) if self.flat is None else (id(self.flat.flat_param), self.flat.index)

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor, over all ranks."""
        return self.tensor.shape if self.flat is None else self.flat.shape

    @property
    def is_plain(self) -> bool:
        """Whether the tensor is an ordinary one, neither sharded nor quantised."""
        return self.flat is None and is_plain(self.tensor)

    @property
    def loadable(self) -> bool:
        """Whether ``local`` holds the values of ``region`` as they are."""
        sharded = self.flat is not None or is_dtensor(self.tensor)
        return is_plain(self.local if sharded else self.tensor)

    @property
    def local(self) -> torch.Tensor:
        """This rank's values."""
        return shards.local_data(self.tensor)

    @property
    def region(self) -> ShardRegion:
        """Where those values lie in the full tensor."""
        if self.flat is not None:
            return self.flat.region(self.name)
        return shards.shard_region(self.tensor, self.name)

    def copy_from(self, stored: LazyTensor) -> None:
        """Copy this rank's shard of ``stored`` into the tensor, which must be materialized."""
        stored.read_region(self.region, self.local)

    def set(self, tensor: torch.Tensor) -> None:
        """Put another tensor in its place, bypassing any patch of ``register_parameter``."""
        self._table()[self.attr] = tensor

    def _table(self) -> dict[str, torch.Tensor]:
        own = vars(self.module)
        table: dict[str, torch.Tensor] = (
            own
            if self.kind == "attribute"
            else own["_parameters" if self.kind == "parameter" else "_buffers"]
        )
        return table


@dataclass(frozen=True)
class Submodule:
    """The part of a model that a load fills, which may be all of it.

    It is reached through the root, where FSDP1 may keep its parameters.

    Attributes:
        root: The model.
        module: The part.
        prefix: What the names of its tensors start with: nothing, or its name and a dot.
    """

    root: nn.Module
    module: nn.Module
    prefix: str = ""

    @classmethod
    def whole(cls, model: nn.Module) -> "Submodule":
        """Return all of ``model``."""
        return cls(model, model)

    @classmethod
    def named(cls, model: nn.Module, name: str) -> "Submodule":
        """Return the submodule of that name, ignoring wrappers, or raise ``FixkitError``."""
        modules: dict[str, nn.Module] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            modules.setdefault(unwrapped_name(path), module)
        del modules[""]
        if (wanted := unwrapped_name(name)) in modules:
            return cls(model, modules[wanted], f"{wanted}.")
        deeper = [path for path in modules if path.endswith(f".{wanted}")]
        nearest = deeper + difflib.get_close_matches(wanted, modules, n=5)
        nearest = nearest or [path for path in modules if "." not in path]
        raise FixkitError(
            f"init.module is '{name}', but the {type(model).__name__} has no such submodule. "
            + (f"The nearest names are {listed(nearest)}." if nearest else "It has none at all.")
        )

    def refs(self) -> list[TensorRef]:
        """Return its tensors, named as in the root."""
        return [ref for ref in tensor_refs(self.root) if ref.name.startswith(self.prefix)]

    def child_of(self, name: str) -> str:
        """Return the name of its child that holds the named tensor."""
        return self.prefix + name.removeprefix(self.prefix).partition(".")[0]

    def unsupported_reason(self) -> str | None:
        """Say why values cannot simply be copied into it, if that is so."""
        for module in self.module.modules():
            if is_offloaded(module):
                return "its weights are offloaded by accelerate"
            by_torch = type(module).__module__.startswith("torch.ao.nn.quantized")
            if by_torch or vars(module).get("hf_quantizer"):
                return "it is quantised"
        for ref in self.refs():
            if is_zero3(ref.tensor):
                return "it is sharded by DeepSpeed ZeRO-3"
            if is_fsdp1_flat(ref.tensor) or ref.attr == shards.FLAT_PARAMETER:
                return "it is sharded by an FSDP wrapper around it, which is the module to pass"
            if not ref.loadable:
                return f"{ref.name} ({type(ref.tensor).__name__}) is sharded, quantised or lazy"
        return None


class DevicePlacer:
    """Materializes a model's tensors, each on the device where it belongs."""

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        refs = tensor_refs(model)
        self.device = device
        self._default = device or model_device(model, refs)
        self._offloaded = shards.offloaded_shards(model)
        placed = [ref for ref in refs if not (ref.is_plain or ref.tensor.is_meta)]
        if moved := [ref for ref in placed if device not in (None, ref.tensor.device)]:
            raise FixkitError(
                f"The shards of {moved[0].name} are on {moved[0].tensor.device} and cannot move to "
                f"{device}. Leave `device` out."
            )

    def materialize(self, group: Sequence[TensorRef]) -> torch.Tensor:
        """Allocate uninitialized storage for the tensor of ``group``. Return its old data."""
        like = group[0].tensor
        device = self._default if like.is_meta or self.device is not None else like.device
        if group[0].is_plain:
            return replace_data(group, torch.empty(like.shape, dtype=like.dtype, device=device))
        offloaded = self.device is None and id(like) in self._offloaded
        return replace_data(group, torch.empty_like(like, device="cpu" if offloaded else device))


def tensor_refs(model: nn.Module, recurse: bool = True) -> list[TensorRef]:
    """Return every tensor of ``model``, under each of its names."""
    found = []
    views = shards.flat_param_views(model) if recurse else {}
    for path, module in model.named_modules(remove_duplicate=False) if recurse else [("", model)]:
        prefix = unwrapped_name(f"{path}." if path else "")
        flattened = views.get(module, {})
        for attr, view in flattened.items():
            found.append(TensorRef(prefix + attr, module, attr, "parameter", view))
        for attr, parameter in module._parameters.items():
            is_flat = attr in flattened or (attr == shards.FLAT_PARAMETER and bool(views))
            if parameter is not None and not is_flat:
                found.append(TensorRef(prefix + attr, module, attr, "parameter"))
        for attr, buffer in module._buffers.items():
            if buffer is not None and attr in module._non_persistent_buffers_set:
                found.append(TensorRef(prefix + attr, module, attr, "non_persistent"))
            elif buffer is not None:
                found.append(TensorRef(prefix + attr, module, attr, "buffer"))
        for attr, value in vars(module).items():
            # One with a grad_fn, such as weight_norm's weight, is computed anew in each forward.
            if isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None:
                found.append(TensorRef(prefix + attr, module, attr, "attribute"))
    return found


def by_tensor(refs: Iterable[TensorRef]) -> list[list[TensorRef]]:
    """Group the references to one and the same tensor."""
    groups: dict[Hashable, list[TensorRef]] = {}
    for ref in refs:
        groups.setdefault(ref.identity, []).append(ref)
    return list(groups.values())


def distinct(refs: Iterable[TensorRef]) -> list[TensorRef]:
    """Return the first reference to each tensor."""
    return [group[0] for group in by_tensor(refs)]


def model_device(model: nn.Module, refs: Iterable[TensorRef]) -> torch.device:
    """Return the device of the shards or the materialized parameters, else torch's default."""
    if (device := shards.compute_device(model)) is not None:
        return device
    devices = {r.tensor.device for r in refs if r.kind == "parameter" and not r.tensor.is_meta}
    if len(devices) == 1:
        return devices.pop()
    default = torch.empty(0).device
    return torch.device("cpu") if default.type == "meta" else default


def replace_data(group: Sequence[TensorRef], values: torch.Tensor) -> torch.Tensor:
    """Make ``values`` the data of the tensor that ``group`` refers to, and return the old data.

    A parameter stays the same object, so optimizers, hooks and ties outside ``group`` still hold.
    """
    tensor = group[0].tensor
    if isinstance(tensor, nn.Parameter):
        return swap_parameter_data(tensor, values, group[0].name)
    for ref in group:
        ref.set(values)
    return tensor


def swap_parameter_data(parameter: nn.Parameter, values: torch.Tensor, name: str) -> torch.Tensor:
    """Make ``values`` the data of ``parameter``, and return the old data."""
    if parameter.is_meta == values.is_meta and not is_dtensor(parameter):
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
    # Assigning the hooks again attaches them to the new data.
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]
    return other.detach()
