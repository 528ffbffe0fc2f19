"""Opens a checkpoint as lazy tensors, of which each rank reads only its shard."""

import contextlib
import dataclasses
import math
import os
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fixkit.common.checkpoint_files import HubRevision, find_file, read_index
from fixkit.common.tensors import is_plain, view_key
from fixkit.common.text import listed
from fixkit.errors import FixkitError

Source = str | os.PathLike[str] | HubRevision | Mapping[str, Any]

BLOCK = 1 << 21
"""How many values are read at a time."""

_NESTS = ("state_dict", "model_state_dict", "model", "module", "state")
_MAX_NESTING = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class NoTensorsError(FixkitError):
    """A source that can be read, and holds no tensor."""


class DamagedError(FixkitError):
    """A weight file that is cut short, or whose header does not fit it."""


@dataclasses.dataclass(frozen=True)
class ShardRegion:
    """The values of a tensor that one rank holds.

    Attributes:
        box: The indices along each dimension.
        start: Under FSDP1, the box is flattened, and the rank holds a slice that starts here.
        strides: How the box was laid out when it was flattened, unless row-major.
    """

    box: tuple[range, ...]
    start: int | None = None
    strides: tuple[int, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of the box."""
        return tuple(map(len, self.box))

    def is_contiguous_in(self, shape: Sequence[int]) -> bool:
        """Whether it is one slice of a row-major tensor of this shape, once that is flattened."""
        return self.sizes[1:] == tuple(shape[1:]) and self.strides is None


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """One tensor of a source. Its values are read on demand.

    Attributes:
        key: Its name in the source.
        shape: Its shape.
        dtype: Its dtype in the source.
        identity: Equal for two keys that were one tensor when they were saved.
        copy_into: Fills a tensor with its values in row-major order, from a flat index on.
        storage: The address of its storage, if it is in memory.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    identity: Hashable
    copy_into: Callable[[torch.Tensor, int], object]
    storage: int = 0

    @classmethod
    def of(cls, key: str, tensor: torch.Tensor) -> "LazyTensor":
        """Wrap an unsharded tensor that is in memory."""
        address = tensor.untyped_storage().data_ptr()
        copy = partial(_copy_from_memory, tensor.detach())
        return cls(key, tuple(tensor.shape), tensor.dtype, view_key(tensor), copy, address)

    def blocks(self, multiple: int = 1) -> Iterator[torch.Tensor]:
        """Yield its values in flat pieces, each a whole ``multiple`` long."""
        count, step = math.prod(self.shape), max(1, BLOCK // multiple) * multiple
        for start in range(0, count, step):
            values = torch.empty(min(step, count - start), dtype=self.dtype, device="cpu")
            self.copy_into(values, start)
            yield values

    def read(self) -> torch.Tensor:
        """Return all its values, on the CPU."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(values, 0)
        return values

    def read_region(self, region: ShardRegion, out: torch.Tensor) -> torch.Tensor:
        """Fill ``out`` with the values of ``region``, and return it."""
        if out.numel() == 0:
            return out
        sizes, row = region.sizes, math.prod(self.shape[1:])
        first = region.box[0].start * row if sizes else 0
        if region.is_contiguous_in(self.shape):
            self.copy_into(out, first + (region.start or 0))
        elif region.start is not None:
            strides = region.strides
            box = out.new_empty_strided(sizes, strides) if strides else out.new_empty(sizes)
            self.read_region(ShardRegion(region.box), box)
            out.copy_(box.as_strided((out.numel(),), (1,), region.start))
        else:
            columns = tuple(slice(indices.start, indices.stop) for indices in region.box[1:])
            for rows in out.split(max(1, BLOCK // row)):
                block = torch.empty((len(rows), *self.shape[1:]), dtype=self.dtype, device="cpu")
                self.copy_into(block, first)
                rows.copy_(block[(slice(None), *columns)])
                first += block.numel()
        return out

    def resized_to(self, shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        """Extend it as the tokenizer fix extends an embedding: new entries are the mean entry.

        It is returned as it is unless ``shape`` is longer in just one dimension.
        """
        shape = tuple(shape)
        if len(shape) != len(self.shape):
            return self
        dims = [dim for dim, size in enumerate(shape) if size != self.shape[dim]]
        if len(dims) != 1 or shape[dims[0]] < self.shape[dims[0]]:
            return self
        if dims == [0]:
            copy = partial(_copy_with_mean_rows, self, dtype)
        else:
            copy = partial(_copy_with_mean_along, self, dtype, dims[0], shape[dims[0]])
        return dataclasses.replace(self, shape=shape, copy_into=copy)


def source_name(source: Source) -> str:
    """Return how messages refer to ``source``."""
    return "the state dict" if isinstance(source, Mapping) else str(source)


def open_source(source: Source) -> dict[str, LazyTensor]:
    """Return the tensors of ``source`` by key, after checking that every file is complete."""
    if isinstance(source, Mapping):
        return _open_mapping(source, source_name(source))
    if not isinstance(source, str | os.PathLike | HubRevision) or source == "":
        raise FixkitError(
            "Weights come from a path, a hub id or a state dict, not from "
            f"{'an empty string' if isinstance(source, str) else type(source).__name__}."
        )
    path = find_file(source)
    return _open_index(path) if path.suffix == ".json" else _open_file(path)


def model_tensors(data: object, depth: int = 0) -> dict[str, torch.Tensor]:
    """Return the model's tensors in a state dict or a training checkpoint, by key."""
    if not isinstance(data, Mapping) or depth > _MAX_NESTING:
        return {}
    for nest in _NESTS:
        if found := model_tensors(data.get(nest), depth + 1):
            return found
    return dict(_flattened(data, "", depth))


def _open_index(index: Path) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for shard, keys in read_index(index).items():
        held = _open_file(index.parent / shard)
        if absent := [key for key in keys if key not in held]:
            raise FixkitError(
                f"The index {index} puts {listed(absent)} in {shard}, which has no such key. "
                "Download or save the checkpoint again."
            )
        found |= {key: held[key] for key in keys}
    return found


def _open_file(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of a safetensors or torch file. The content tells which, not the name."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise FixkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if start.startswith(b"version https://git-lfs"):
        raise FixkitError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    zipped = start.startswith(b"PK\x03\x04")
    if not zipped and start[8:9] == b"{":
        return _open_safetensors(path)
    # torch's oldest format, a tar archive, stays out: before 2.6 it slips past weights_only.
    if zipped or (start[:1] == b"\x80" and b"\x8a\x0a" in start[:16]):
        return _open_mapping(_load_torch_file(path, zipped), str(path))
    raise FixkitError(
        f"{path} is neither a safetensors file nor a torch file, or is truncated. "
        "Check the path, or download or save it again."
    )


def _open_mapping(data: object, origin: str) -> dict[str, LazyTensor]:
    """Return the tensors of a state dict, which may be nested in a training checkpoint."""
    found = model_tensors(data)
    if not found:
        raise NoTensorsError(f"There are no tensors in {origin}. Save and pass model.state_dict().")
    for key, tensor in found.items():
        if tensor.is_meta or not is_plain(tensor):
            problem = "on the meta device and has no values" if tensor.is_meta else "not dense"
            raise FixkitError(
                f"{key} in {origin} is {problem}. Pass a full state dict, neither sharded nor "
                "quantised, from a model that holds its weights."
            )
    return {key: LazyTensor.of(key, tensor) for key, tensor in found.items()}


def _flattened(
    data: Mapping[Any, Any], prefix: str, depth: int
) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in data.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping) and depth < _MAX_NESTING:
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)


def _load_torch_file(path: Path, zipped: bool) -> object:
    try:
        return torch.load(str(path), map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise FixkitError(
            f"{path} is damaged, or holds objects other than tensors, and reading those could run "
            "code. If you trust it, read it with torch.load(..., weights_only=False) and pass the "
            "result."
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _damaged(path, error) from error


class _SafetensorsFile:
    """Maps a file anew every few MiB, since the pages that were read stay resident until then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle: Any = None
        self._values_read = 0

    @contextlib.contextmanager
    def reading(self, count: int) -> Iterator[Any]:
        """Yield the ``safe_open`` handle, from which ``count`` values will be read."""
        from safetensors import SafetensorError

        try:
            with torch.device("cpu"):
                self._handle = self._handle or self._open()
                yield self._handle
        except (SafetensorError, OSError) as error:  # It checks each offset against the size.
            raise _damaged(self._path, error) from error
        self._values_read += count
        if self._values_read >= BLOCK // 8:
            self._handle, self._values_read = None, 0

    def _open(self) -> Any:
        from safetensors import safe_open

        try:
            return safe_open(str(self._path), framework="pt")
        except (RuntimeError, MemoryError) as error:
            raise FixkitError(
                f"Cannot map {self._path} into memory ({error}). If it is larger than this "
                "machine's memory and swap, save it in smaller shards."
            ) from error


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    found, source = {}, _SafetensorsFile(path)
    with source.reading(BLOCK) as file:
        metadata = file.metadata() or {}
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            if hasattr(header, "get_dtype"):
                dtype = _DTYPES.get(header.get_dtype())
            else:  # safetensors 0.3.1. The tensor is only mapped.
                dtype = file.get_tensor(key).dtype
            if dtype is None:
                raise FixkitError(
                    f"{key} in {path} has the type {header.get_dtype()}, which fixkit cannot read. "
                    "Load this file with the library that wrote it."
                )
            shape = tuple(header.get_shape())
            copy = partial(_copy_from_safetensors, source, key, shape)
            found[key] = LazyTensor(key, shape, dtype, (path, key), copy)
    # safetensors' save_model drops all names of a tensor but one, and lists them in the metadata.
    dropped = {name: found[kept] for name, kept in sorted(metadata.items()) if kept in found}
    return dropped | found


def _copy_from_safetensors(
    source: _SafetensorsFile, key: str, shape: tuple[int, ...], out: torch.Tensor, start: int
) -> None:
    if out.numel() == 0:
        return
    row = math.prod(shape[1:])
    with _flat_view(out) as flat:
        for block in flat.split(BLOCK):
            with source.reading(len(block)) as file:
                stored = file.get_slice(key)
                if tuple(stored.get_shape()) != shape:
                    raise OSError("it changed while it was being read")
                rows = slice(start // row, -(-(start + len(block)) // row))
                values = stored[rows] if shape else file.get_tensor(key)
                block.copy_(values.reshape(-1).narrow(0, start % row, len(block)))
            del file, stored, values
            start += len(block)


def _copy_from_memory(values: torch.Tensor, out: torch.Tensor, start: int) -> None:
    if out.shape != values.shape:
        values = values.reshape(-1)[start : start + out.numel()].view(out.shape)
    out.copy_(values)


def _copy_with_mean_rows(
    stored: LazyTensor, dtype: torch.dtype, out: torch.Tensor, start: int
) -> None:
    with _flat_view(out) as flat:
        old = min(len(flat), max(0, math.prod(stored.shape) - start))
        if old:
            stored.copy_into(flat[:old], start)
        if old < len(flat):
            row = math.prod(stored.shape[1:])
            total = torch.zeros(row, dtype=torch.float64, device="cpu")
            for block in stored.blocks(row):
                total += block.view(-1, row).to(dtype).sum(0, dtype=torch.float64)
            columns = torch.arange(start + old, start + len(flat), device="cpu") % row
            flat[old:].copy_((total / stored.shape[0])[columns])


def _copy_with_mean_along(
    stored: LazyTensor, dtype: torch.dtype, dim: int, size: int, out: torch.Tensor, start: int
) -> None:
    old = stored.read().to(dtype)
    mean = old.mean(dim, keepdim=True, dtype=torch.float64).to(dtype)
    extended = torch.cat([old, mean.repeat_interleave(size - old.shape[dim], dim)], dim)
    _copy_from_memory(extended, out, start)


@contextlib.contextmanager
def _flat_view(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a 1-D tensor whose values end up in ``out``."""
    flat = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
    yield flat
    if not out.is_contiguous():
        out.copy_(flat.view(out.shape))


def _damaged(path: Path, error: Exception) -> FixkitError:
    return DamagedError(f"{path} is truncated or damaged ({error}). Download or save it again.")
