"""Opens a checkpoint as lazy tensors, of which each rank reads only its shard."""

import contextlib
import math
import os
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fixkit.common.checkpoint_files import HubRevision, find_file, read_index
from fixkit.common.lazy_tensor import BLOCK, LazyTensor, flat_view
from fixkit.common.tensors import is_plain
from fixkit.common.text import listed
from fixkit.errors import FixkitError

Source = str | os.PathLike[str] | HubRevision | Mapping[str, Any]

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
    with flat_view(out) as flat:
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


def _damaged(path: Path, error: Exception) -> FixkitError:
    return DamagedError(f"{path} is truncated or damaged ({error}). Download or save it again.")
