"""Finds a model's parameters in a checkpoint: by name, and failing that by value."""

import contextlib
import functools
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.checkpoint import NoTensorsError, open_source
from fixkit.common.checkpoint_files import USUAL_FILES, WEIGHT_SUFFIXES, read_index
from fixkit.common.conversion import FindConversions, converted
from fixkit.common.key_matching import match_keys
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.meta_replica import is_pretrained
from fixkit.common.tensors import full_numel, is_dtensor, is_plain, is_sharded, local_shard
from fixkit.errors import FixkitError
from fixkit.fixes.checkpoint.weights import (
    Weight,
    adapter_model,
    adapter_of,
    has_known_key,
    key_in_adapter,
)

Stored = Mapping[str, LazyTensor]

_SAMPLE = 4096
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")


class Contents:
    """What a checkpoint has of a model. Only headers are read until values are compared.

    Attributes:
        found: The stored tensors under each weight's names.
        expected: The weights whose key is known, so that one which is not found is missing.
        is_adapter: Whether the checkpoint is only PEFT adapters.
    """

    def __init__(self, expected: Iterable[Weight], others: Callable[[], list[LazyTensor]]) -> None:
        self.found: dict[Weight, list[LazyTensor]] = {}
        self.expected = list(expected)
        self.is_adapter = False
        self._others = functools.cache(others)

    def add(self, stored: Stored, names: Mapping[str, Weight]) -> None:
        """Look for weights under these names. The keys may have another prefix."""
        for name, key in match_keys(stored, names, "the checkpoint").items():
            self.found.setdefault(names[name], []).append(stored[key])

    def lacks(self, weight: Weight) -> bool:
        """Whether the checkpoint has less than the whole weight under its names."""
        tensor = weight.tensor
        # Saved without being gathered, a sharded tensor is a slice, or empty.
        size = max(full_numel(tensor), is_sharded(tensor))
        return all(math.prod(stored.shape) < size for stored in self.found.get(weight, ()))

    def has_values_of(self, weight: Weight) -> bool:
        """Whether a tensor under some other name may be this weight."""
        alike = (other for other in self._others() if other.shape == weight.tensor.shape)
        return not all(differs(weight.tensor, other) for other in alike)


def of_state_dict(state: Mapping[str, Any], weights: Sequence[Weight]) -> Contents:
    """Return the contents of a state dict. Those of its tensors that are sharded are not read."""
    stored = {key: _lazy(key, value) for key, value in state.items() if isinstance(value, Tensor)}
    contents = Contents(weights, lambda: _unused(stored, contents))
    contents.add(stored, _by_name(weights))
    return contents


def of_folder(
    folder: Path, model: nn.Module, weights: Sequence[Weight], find: FindConversions
) -> Contents | None:
    """Return the contents of what ``save_pretrained`` or a trainer wrote, in a known format."""
    holder, whole = adapter_model(model), model_file(folder)
    adapters = {} if holder is None else _adapter_files(folder, holder)
    if whole is None and not adapters:
        return None
    stored: dict[str, LazyTensor] = {}
    contents = Contents(weights, lambda: [*_unused(stored, contents), *_in_other_files(folder)])
    if whole is not None:
        stored |= in_layout_of(model, open_source(whole), _by_name(weights), find)
        contents.add(stored, _by_name(weights))
    for adapter, path in adapters.items():
        tensors = _open_adapter(path)
        stored |= {f"{adapter}: {key}": tensor for key, tensor in tensors.items()}
        contents.add(tensors, _names_in_adapter(weights, adapter, list(holder.peft_config)))
    if whole is None:
        contents.is_adapter = True
        contents.expected = [
            weight
            for weight in weights
            if has_known_key(weight, holder)
            if weight.in_base or adapter_of(weight.names[0], list(adapters))
        ]
    return contents


def is_adapter(folder: str | os.PathLike[str], model: nn.Module) -> bool:
    """Whether the folder has an adapter of the model, and not the whole model."""
    holder, folder = adapter_model(model), Path(folder)
    is_whole = any((folder / name).is_file() for name in USUAL_FILES)
    return holder is not None and not is_whole and bool(_adapter_files(folder, holder))


def model_file(folder: Path) -> Path | None:
    """Return the folder's weight file or shard index, unless opening it would read all of it."""
    path = next((folder / name for name in USUAL_FILES if (folder / name).is_file()), None)
    if path is None:
        return None
    first = folder / min(read_index(path)) if path.suffix == ".json" else path
    return path if _is_mapped(first) else None


def in_layout_of(
    model: nn.Module, stored: Stored, names: Mapping[str, Weight], find: FindConversions
) -> Stored:
    """Undo the renaming and fusing that ``save_pretrained`` does, if any weight is not found."""
    found = {names[name] for name in match_keys(stored, names, "the checkpoint")}
    return stored if found >= set(names.values()) else converted(stored, model, find)


def differs(tensor: Tensor, stored: LazyTensor) -> bool:
    """Whether the first or last values show that ``stored`` is not ``tensor``, after a cast."""
    values = _leading_values(tensor)
    comparable = stored.copy_into is not _no_values and stored.dtype.is_floating_point
    if values is None or not comparable or stored.shape != tensor.shape:
        return False
    count = min(_SAMPLE, len(values))
    for start in {0, len(values) - count}:
        ours = values[start : start + count].cpu()
        theirs = torch.empty(count, dtype=stored.dtype, device="cpu")
        stored.copy_into(theirs, start)
        casts = ((ours, theirs.to(ours.dtype)), (ours.to(theirs.dtype), theirs))
        if not any(a.double().allclose(b.double(), 0, 0, equal_nan=True) for a, b in casts):
            return True
    return False


def _leading_values(tensor: Any) -> Tensor | None:
    """Return the values that start the tensor, flat, if the first rank has them as they are."""
    if is_dtensor(tensor):
        by_rows = all(p.is_replicate() or p.is_shard(0) for p in tensor.placements)
        is_first = not any(tensor.device_mesh.get_coordinate() or [1])
        if not (by_rows and is_first):
            return None
    elif not is_plain(tensor):
        return None
    local = local_shard(tensor).detach()
    is_readable = is_plain(local) and local.is_contiguous() and not local.is_meta
    return local.view(-1) if is_readable else None


def _by_name(weights: Iterable[Weight]) -> dict[str, Weight]:
    return {name: weight for weight in weights for name in weight.names}


def _unused(stored: Stored, contents: Contents) -> list[LazyTensor]:
    used = {id(tensor) for tensors in contents.found.values() for tensor in tensors}
    return [tensor for tensor in stored.values() if id(tensor) not in used]


def _lazy(key: str, tensor: Tensor) -> LazyTensor:
    if is_plain(tensor) and not tensor.is_meta:
        return LazyTensor.of(key, tensor)
    return LazyTensor(key, tuple(tensor.shape), tensor.dtype, key, _no_values)


def _no_values(out: Tensor, start: int) -> None:
    raise NotImplementedError


def _is_mapped(path: Path) -> bool:
    return path.suffix == ".safetensors" or zipfile.is_zipfile(path)


def _adapter_files(folder: Path, holder: Any) -> dict[str, Path]:
    """Return each adapter's file. One is at the top, and the others have folders of their own."""
    top = holder.active_adapters()[0] if is_pretrained(holder) else "default"
    homes = {name: folder if name == top else folder / name for name in holder.peft_config}
    paths = ((name, home / file) for name, home in homes.items() for file in _ADAPTER_FILES[::-1])
    return {name: path for name, path in paths if path.is_file()}


def _open_adapter(path: Path) -> Stored:
    try:
        return open_source(path)
    except NoTensorsError:
        return {}


def _names_in_adapter(
    weights: Iterable[Weight], adapter: str, adapters: Sequence[str]
) -> dict[str, Weight]:
    return {
        name if weight.in_base else key_in_adapter(name, adapter): weight
        for name, weight in _by_name(weights).items()
        if weight.in_base or adapter_of(name, adapters) == adapter
    }


def _in_other_files(folder: Path) -> list[LazyTensor]:
    """Return what a trainer's subclass has saved beside the model, such as a head."""
    found: list[LazyTensor] = []
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        is_model = path.parent == folder and path.name.startswith(("model.", "model-", "adapter_"))
        is_other = not is_model and not path.name.startswith((*_NOT_WEIGHTS, "pytorch_model"))
        is_earlier = path.parent != folder and path.parent.name.startswith("checkpoint-")
        if path.suffix in WEIGHT_SUFFIXES and is_other and not is_earlier and _is_mapped(path):
            with contextlib.suppress(FixkitError):
                found += open_source(path).values()
    return found
