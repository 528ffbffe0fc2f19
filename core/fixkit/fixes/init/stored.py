"""Tensors in a file or a state dict, described before any of them is read."""

import ctypes
import json
import math
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.init.slots import is_plain, memory_of

_NESTS = ("state_dict", "model_state_dict", "model", "module", "state")
_MAX_NESTING = 8
BLOCK = 1 << 21
"""How many values are read at a time, where they cannot go straight to their place."""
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


@dataclass(frozen=True)
class Stored:
    """One tensor of a source.

    Attributes:
        key: Its name in the source.
        shape: Its shape.
        dtype: Its dtype in the source.
        place: Equal for two keys that were one tensor when they were saved.
        copy_into: Fills a tensor with its values, row by row, from the given flat index on.
        storage: The address of its storage, if it is in memory.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    place: Hashable
    copy_into: Callable[[torch.Tensor, int], object]
    storage: int = 0

    def read(self) -> torch.Tensor:
        """Return a copy on the CPU."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(values, 0)
        return values

    def blocks(self, multiple: int = 1) -> Iterator[torch.Tensor]:
        """Yield its values in flat pieces, each a whole ``multiple`` long."""
        count, step = math.prod(self.shape), max(1, BLOCK // multiple) * multiple
        for start in range(0, count, step):
            values = torch.empty(min(step, count - start), dtype=self.dtype, device="cpu")
            self.copy_into(values, start)
            yield values


def describe_file(path: Path) -> dict[str, Stored]:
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
        return _describe_safetensors(path)
    # torch's oldest format, a tar archive, stays out: before 2.6 it slips past weights_only.
    if zipped or (start[:1] == b"\x80" and b"\x8a\x0a" in start[:16]):
        return describe_mapping(_load_torch_file(path, zipped), str(path))
    raise FixkitError(
        f"{path} is neither a safetensors file nor a torch file, or is truncated. "
        "Check the path, or download or save it again."
    )


def describe_mapping(data: object, origin: str) -> dict[str, Stored]:
    """Return the tensors of a state dict, which may be nested in a training checkpoint."""
    found = _model_tensors(data)
    if not found:
        raise FixkitError(f"There are no tensors in {origin}. Save and pass model.state_dict().")
    for key, tensor in found.items():
        if tensor.is_meta or not is_plain(tensor):
            state = "on the meta device and has no values" if tensor.is_meta else "not dense"
            raise FixkitError(
                f"{key} in {origin} is {state}. Pass a full state dict, neither sharded nor "
                "quantised, from a model that holds its weights."
            )
    return {key: of_tensor(key, tensor) for key, tensor in found.items()}


def of_tensor(key: str, tensor: torch.Tensor) -> Stored:
    """Describe a whole tensor that is in memory."""
    address = tensor.untyped_storage().data_ptr()
    copy = partial(_copy, tensor.detach())
    return Stored(key, tuple(tensor.shape), tensor.dtype, memory_of(tensor), copy, address)


def _copy(values: torch.Tensor, out: torch.Tensor, start: int) -> None:
    if out.shape != values.shape:
        values = values.reshape(-1)[start : start + out.numel()].view(out.shape)
    out.copy_(values)


def _model_tensors(data: object, depth: int = 0) -> dict[str, torch.Tensor]:
    if not isinstance(data, Mapping) or depth > _MAX_NESTING:
        return {}
    for nest in _NESTS:
        if found := _model_tensors(data.get(nest), depth + 1):
            return found
    return dict(_flattened(data, "", depth))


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


def _describe_safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(str(path), framework="numpy"):  # Checks every offset against the size.
            pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise _damaged(path, error) from error
    notes = header.pop("__metadata__", None) or {}
    found = {}
    for key, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise FixkitError(
                f"{key} in {path} has the type {entry['dtype']}, which fixkit cannot read. "
                "Load this file with the library that wrote it."
            )
        reader = partial(_read, path, 8 + length + entry["data_offsets"][0], dtype)
        found[key] = Stored(key, tuple(entry["shape"]), dtype, (path, key), reader)
    # safetensors' save_model drops all names of a tensor but one, and notes them here.
    dropped = {name: found[kept] for name, kept in notes.items() if kept in found}
    return dropped | found


def _read(path: Path, offset: int, dtype: torch.dtype, out: torch.Tensor, start: int) -> None:
    # Plain reads, straight into the parameter: the pages of a mapped file count as resident.
    if out.numel() == 0:
        return
    direct = out.dtype == dtype and out.is_cpu and out.is_contiguous()
    values = out.detach() if direct else torch.empty(out.shape, dtype=dtype, device="cpu")
    # Not through .numpy(), which marks the storage as never resizable; FSDP resizes it.
    raw = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())
    try:
        with path.open("rb") as file:
            file.seek(offset + start * dtype.itemsize)
            if file.readinto(raw) != len(raw):
                raise OSError("it shrank while it was being read")
    except OSError as error:
        raise _damaged(path, error) from error
    if not direct:
        out.copy_(values)


def _damaged(path: Path, error: Exception) -> FixkitError:
    return FixkitError(f"{path} is truncated or damaged ({error}). Download or save it again.")
