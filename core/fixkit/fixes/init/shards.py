"""Which part of a tensor this rank holds. The private names of torch's FSDP are all here."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit.errors import FixkitError

FLAT_PARAMETER = "_flat_param"
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_FSDP2_NAMES = (
    "_setattr_on_modules",
    "mesh_info",
    "offload_to_cpu",
    "reset_sharded_param",
    "sharded_param",
)


@dataclass(frozen=True)
class Part:
    """The values of a tensor that one rank holds.

    Attributes:
        box: The indices along each dimension.
        start: Under FSDP1, the box is flattened, and the rank holds a stretch that starts here.
        strides: How the box was laid out when it was flattened, unless row by row.
    """

    box: tuple[range, ...]
    start: int | None = None
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Flat:
    """One of the parameters that FSDP1 has merged into the flat parameter ``merged``."""

    merged: Any
    index: int

    @property
    def shape(self) -> torch.Size:
        """The shape that it had in the model."""
        spec = self.merged._param_extensions[self.index]
        return torch.Size(self.merged._shapes[self.index] if spec is None else spec.shape)

    @property
    def local(self) -> torch.Tensor:
        """This rank's stretch of it, which may be empty."""
        info = self.merged._shard_param_infos[self.index]
        shard: torch.Tensor = getattr(self.merged, "_local_shard", self.merged).data
        if not info.in_shard:
            return shard[:0]
        return shard[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]

    def part(self, name: str) -> Part:
        """Return where that stretch lies."""
        merged, index = self.merged, self.index
        spec = merged._param_extensions[index]  # Set under tensor parallelism.
        box = tuple(map(range, self.shape)) if spec is None else _box(spec, name)
        in_rows = not hasattr(merged, "_contiguities") or merged._contiguities[index]
        start = merged._shard_param_infos[index].intra_param_start_idx or 0
        return Part(box, start, None if in_rows else tuple(merged._strides[index]))


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is a DTensor, without the second that it takes to import them."""
    return type(tensor).__name__ == "DTensor"


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the memory that this rank has for ``tensor``. Writes to it leave no trace."""
    local: torch.Tensor = getattr(tensor, "_local_tensor") if is_dtensor(tensor) else tensor  # noqa: B009
    return local.data


def part_of(tensor: Any, name: str) -> Part:
    """Return what this rank holds of a DTensor or a whole tensor."""
    if not is_dtensor(tensor):
        return Part(tuple(map(range, tensor.shape)))
    box, local = _box(tensor._spec, name), local_of(tensor)
    sizes = tuple(map(len, box))
    if sizes != local.shape and (local.numel() or math.prod(sizes)):
        raise _unknown_layout(name, tensor.placements)
    return Part(box)


def same_layout(tensors: Sequence[Any]) -> bool:
    """Whether these DTensors are spread in one and the same way."""
    return len({(tensor.device_mesh, tuple(tensor.placements)) for tensor in tensors}) == 1


def flats_in(model: nn.Module) -> dict[nn.Module, dict[str, Flat]]:
    """Return the parameters that FSDP1 has taken from each module of ``model``."""
    found: dict[nn.Module, dict[str, Flat]] = {}
    for handle in _handles(model):
        merged = handle.flat_param
        for index, (attr, module, _) in enumerate(merged._param_infos):
            found.setdefault(module, {})[attr] = Flat(merged, index)
        for attr, module, _, first_attr, first_module, _ in merged._shared_param_infos:
            found.setdefault(module, {})[attr] = found[first_module][first_attr]
    return found


def is_fsdp1(module: nn.Module) -> bool:
    """Whether ``module`` is FSDP1's wrapper."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, "FullyShardedDataParallel", ()))


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP keeps its own references to this module's parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or tensor parallelism has been applied to any part of ``model``."""
    return any(_is_fsdp2(module) or is_fsdp1(module) for module in model.modules()) or any(
        map(is_dtensor, model.parameters())
    )


def unfamiliar(model: nn.Module) -> str | None:
    """Say so if this torch's FSDP lacks a private name that this file needs for ``model``."""
    try:
        for flats in flats_in(model).values():
            for flat in flats.values():
                _ = flat.shape, flat.local
        for parameter in _fsdp2_parameters(model):
            for name in _FSDP2_NAMES:
                getattr(parameter, name)
    except AttributeError as error:
        return f"FSDP has changed in torch {torch.__version__} ({error}; tested: 2.7 and 2.13)"
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of FSDP1, activation checkpointing or compilation."""
    inner = next((module._modules[name] for name in WRAPPERS if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def plain_name(name: str) -> str:
    """Return ``name`` as it was before any wrapper."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def reshard(model: nn.Module) -> None:
    """Drop the gathered parameters that a forward pass left behind. No rank waits for another."""
    for module in filter(_is_fsdp2, model.modules()):
        getattr(module, "reshard")()  # noqa: B009
    for handle in _handles(model):
        has_run = hasattr(handle.flat_param, "_full_param_padded")
        if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
            handle._prefetched = False


def refresh(model: nn.Module) -> None:
    """Tell FSDP2 that shards have new memory, as its own ``to_empty()`` does."""
    with torch.no_grad():
        for parameter in _fsdp2_parameters(model):
            parameter.reset_sharded_param()
            if not parameter.sharded_param.is_meta:  # Mends a tie that assign=True has broken.
                parameter._setattr_on_modules(parameter.sharded_param)


def offloaded_shards(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that FSDP2 wants on the CPU."""
    return {id(p.sharded_param) for p in _fsdp2_parameters(model) if p.offload_to_cpu}


def compute_device(model: nn.Module) -> torch.device | None:
    """Return the device on which a sharded model runs."""
    kinds = [_mesh(p).device_type for p in model.parameters() if is_dtensor(p)]
    devices = [*(handle.device for handle in _handles(model)), *kinds]
    return torch.empty(0, device=devices[0]).device if devices else None


def groups_of(model: nn.Module) -> list[Any]:
    """Return the process groups that ``model`` is spread over, in the same order on each rank."""
    groups = []
    for module in filter(is_fsdp1, model.modules()):
        groups += [vars(module).get(name) for name in ("process_group", "_inter_node_pg")]
    meshes = [_mesh(p) for p in model.parameters() if is_dtensor(p)]
    meshes += [parameter.mesh_info.mesh for parameter in _fsdp2_parameters(model)]
    for mesh in dict.fromkeys(meshes):
        if mesh.get_coordinate() is not None:
            groups += [mesh.get_group(dim) for dim in range(mesh.ndim)]
    return [group for group in dict.fromkeys(groups) if group is not None]


def _mesh(tensor: Any) -> Any:
    return tensor.device_mesh


def _is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _handles(model: nn.Module) -> list[Any]:
    handles = (vars(module).get("_handle") for module in filter(is_fsdp1, model.modules()))
    return [handle for handle in handles if handle is not None]


def _fsdp2_parameters(model: nn.Module) -> Iterator[Any]:
    for module in filter(_is_fsdp2, model.modules()):
        state = getattr(module, "_get_fsdp_state")()  # noqa: B009
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if groups is None else groups:
            yield from group.fsdp_params if group else ()


def _box(spec: Any, name: str) -> tuple[range, ...]:
    position = spec.mesh.get_coordinate()
    if position is None:
        return tuple(range(0) for _ in spec.shape)
    box = list(map(range, spec.shape))
    cuts = [(axis, p) for axis, p in enumerate(spec.placements) if not p.is_replicate()]
    # FSDP2 cuts what tensor parallelism has cut already, and marks that with a split factor.
    late = [(axis, p) for axis, p in cuts if getattr(p, "split_factor", 1) > 1]
    for axis, placement in [cut for cut in cuts if cut not in late] + late[::-1]:
        dim = getattr(placement, "dim", None)
        earlier = [spec.mesh.size(a) for a, p in cuts if a > axis and getattr(p, "dim", -1) == dim]
        if dim is None or getattr(placement, "split_factor", 1) not in (1, math.prod(earlier)):
            raise _unknown_layout(name, spec.placements)
        size = -(-len(box[dim]) // spec.mesh.size(axis))
        box[dim] = box[dim][size * position[axis] : size * (position[axis] + 1)]
    return tuple(box)


def _unknown_layout(name: str, placements: object) -> FixkitError:
    return FixkitError(
        f"{name} is spread over the ranks in a way that fixkit does not know ({placements}). "
        "Load the weights before sharding it, or with the library that did."
    )
