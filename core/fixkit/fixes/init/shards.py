"""Which part of a tensor this rank holds. The private names of torch's FSDP are all here."""

import importlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit.common.lazy_tensor import ShardRegion
from fixkit.common.tensors import is_dtensor, local_shard
from fixkit.errors import FixkitError

FLAT_PARAMETER = "_flat_param"
_FSDP2_NAMES = (
    "_setattr_on_modules",
    "mesh_info",
    "offload_to_cpu",
    "reset_sharded_param",
    "sharded_param",
)


@dataclass(frozen=True, eq=False)
class FlatParamView:
    """One of the parameters that FSDP1 has merged into the flat parameter ``flat_param``."""

    flat_param: Any
    index: int

    @property
    def shape(self) -> torch.Size:
        """The shape that it had in the model."""
        spec = self.flat_param._param_extensions[self.index]
        return torch.Size(self.flat_param._shapes[self.index] if spec is None else spec.shape)

    @property
    def local(self) -> torch.Tensor:
        """This rank's slice of it, which may be empty."""
        info = self.flat_param._shard_param_infos[self.index]
        shard: torch.Tensor = getattr(self.flat_param, "_local_shard", self.flat_param).data
        if not info.in_shard:
            return shard[:0]
        return shard[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]

    def region(self, name: str) -> ShardRegion:
        """Return where that slice lies."""
        flat_param, index = self.flat_param, self.index
        spec = flat_param._param_extensions[index]  # Set under tensor parallelism.
        box = tuple(map(range, self.shape)) if spec is None else _box(spec, name)
        row_major = not hasattr(flat_param, "_contiguities") or flat_param._contiguities[index]
        start = flat_param._shard_param_infos[index].intra_param_start_idx or 0
        return ShardRegion(box, start, None if row_major else tuple(flat_param._strides[index]))


def local_data(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's values of ``tensor``. Writes to them bypass the version counter."""
    return local_shard(tensor).data


def shard_region(tensor: Any, name: str) -> ShardRegion:
    """Return what this rank holds of a DTensor or an unsharded tensor."""
    if not is_dtensor(tensor):
        return ShardRegion(tuple(map(range, tensor.shape)))
    region, local = ShardRegion(_box(tensor._spec, name)), local_data(tensor)
    if region.sizes != local.shape and (local.numel() or math.prod(region.sizes)):
        raise _unknown_layout(name, tensor.placements)
    return region


def same_layout(tensors: Sequence[Any]) -> bool:
    """Whether these DTensors are sharded in the same way."""
    return len({(tensor.device_mesh, tuple(tensor.placements)) for tensor in tensors}) == 1


def flat_param_views(model: nn.Module) -> dict[nn.Module, dict[str, FlatParamView]]:
    """Return the parameters that FSDP1 has taken from each module of ``model``."""
    found: dict[nn.Module, dict[str, FlatParamView]] = {}
    for handle in _handles(model):
        flat_param = handle.flat_param
        for index, (attr, module, _) in enumerate(flat_param._param_infos):
            found.setdefault(module, {})[attr] = FlatParamView(flat_param, index)
        for attr, module, _, first_attr, first_module, _ in flat_param._shared_param_infos:
            found.setdefault(module, {})[attr] = found[first_module][first_attr]
    return found


def missing_private_api(model: nn.Module) -> str | None:
    """Say so if this torch's FSDP lacks a private name that this file needs for ``model``."""
    try:
        for views in flat_param_views(model).values():
            for view in views.values():
                _ = view.shape, view.local
        for parameter in _fsdp2_parameters(model):
            for name in _FSDP2_NAMES:
                getattr(parameter, name)
    except AttributeError as error:
        return f"FSDP has changed in torch {torch.__version__} ({error}; tested: 2.7 and 2.13)"
    return None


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
    """Tell FSDP2 that shards were materialized, as its own ``to_empty()`` does."""
    with torch.no_grad():
        for parameter in _fsdp2_parameters(model):
            parameter.reset_sharded_param()
            if not parameter.sharded_param.is_meta:  # Restores a tie that assign=True has broken.
                parameter._setattr_on_modules(parameter.sharded_param)


def offloaded_shards(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that FSDP2 wants on the CPU."""
    return {id(p.sharded_param) for p in _fsdp2_parameters(model) if p.offload_to_cpu}


def compute_device(model: nn.Module) -> torch.device | None:
    """Return the device on which a sharded model runs."""
    kinds = [_mesh(p).device_type for p in model.parameters() if is_dtensor(p)]
    devices = [*(handle.device for handle in _handles(model)), *kinds]
    return torch.empty(0, device=devices[0]).device if devices else None


def process_groups(model: nn.Module) -> list[Any]:
    """Return the process groups that ``model`` is spread over, in the same order on each rank."""
    groups = []
    for module in filter(_is_fsdp1, model.modules()):
        groups += [vars(module).get(name) for name in ("process_group", "_inter_node_pg")]
    meshes = [_mesh(p) for p in model.parameters() if is_dtensor(p)]
    meshes += [parameter.mesh_info.mesh for parameter in _fsdp2_parameters(model)]
    for mesh in dict.fromkeys(meshes):
        if mesh.get_coordinate() is not None:
            groups += [mesh.get_group(dim) for dim in range(mesh.ndim)]
    return [group for group in dict.fromkeys(groups) if group is not None]


def _mesh(tensor: Any) -> Any:
    return tensor.device_mesh


def _is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, "FullyShardedDataParallel", ()))


def _is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _handles(model: nn.Module) -> list[Any]:
    handles = (vars(module).get("_handle") for module in filter(_is_fsdp1, model.modules()))
    return [handle for handle in handles if handle is not None]


def _fsdp2_parameters(model: nn.Module) -> Iterator[Any]:
    for module in filter(_is_fsdp2, model.modules()):
        state = getattr(module, "_get_fsdp_state")()  # noqa: B009
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if groups is None else groups:
            yield from group.fsdp_params if group else ()


def _box(spec: Any, name: str) -> tuple[range, ...]:
    """Return the indices that this rank holds of a DTensor, along each dimension."""
    mesh, placements = spec.mesh, spec.placements
    if mesh.get_coordinate() is None:
        return tuple(range(0) for _ in spec.shape)
    dims = {a: getattr(p, "dim", None) for a, p in enumerate(placements) if not p.is_replicate()}
    # FSDP2 shards what tensor parallelism has sharded already, and marks that with a split factor.
    factors = {axis: getattr(placements[axis], "split_factor", 1) for axis in dims}
    for axis, dim in dims.items():
        inner = math.prod(mesh.size(a) for a in dims if a > axis and dims[a] == dim)
        if dim is None or factors[axis] not in (1, inner):
            raise _unknown_layout(name, placements)

    # What torch makes of a split factor depends on its version, so it is asked about one mesh axis
    # at a time, in the order in which they were applied.
    order = [a for a in dims if factors[a] == 1] + [a for a in reversed(dims) if factors[a] > 1]
    package = f"torch.distributed.{'tensor' if torch.__version__ >= '2.5' else '_tensor'}"
    api, utils = importlib.import_module(package), importlib.import_module(f"{package}._utils")
    box = tuple(map(range, spec.shape))
    for axis in order:
        one = [api.Shard(dims[a]) if a == axis else api.Replicate() for a in range(mesh.ndim)]
        with torch.device("cpu"):  # It computes with tensors.
            sizes, starts = utils.compute_local_shape_and_global_offset(
                tuple(map(len, box)), mesh, one
            )
        box = tuple(b[i : i + n] for b, i, n in zip(box, starts, sizes, strict=True))
    return box


def _unknown_layout(name: str, placements: object) -> FixkitError:
    return FixkitError(
        f"{name} is spread over the ranks in a way that fixkit does not know ({placements}). "
        "Load the weights before sharding it, or with the library that did."
    )
