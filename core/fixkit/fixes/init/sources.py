"""Finds the tensors that a path, a hub id or a state dict stands for."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.init import hub
from fixkit.fixes.init.stored import Stored, describe_file, describe_mapping
from fixkit.fixes.init.wording import listed

Source = str | os.PathLike[str] | Mapping[str, Any]

_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def name_of(source: Source) -> str:
    """Return how messages refer to ``source``."""
    return "the state dict" if isinstance(source, Mapping) else str(source)


def describe(source: Source) -> dict[str, Stored]:
    """Return the tensors of ``source`` by key, after checking that every file is whole."""
    if isinstance(source, Mapping):
        return describe_mapping(source, name_of(source))
    if not isinstance(source, str | os.PathLike) or source == "":
        raise FixkitError(
            "Weights come from a path, a hub id or a state dict, not from "
            f"{'an empty string' if isinstance(source, str) else type(source).__name__}."
        )
    if isinstance(source, str) and hub.is_hub_id(source, Path()):
        path = _download(source)
    else:
        path = Path(source).expanduser().absolute()
        path = _choose_file(path) if path.is_dir() else path
    return _describe_shards(path) if path.suffix == ".json" else describe_file(path)


def _download(repo: str) -> Path:
    path = hub.fetch(repo, _USUAL_FILES)
    if path.suffix == ".json":
        for shard in _read_index(path):
            hub.fetch(repo, [shard], revision=path.parent.name)
    return path


def _choose_file(folder: Path) -> Path:
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    for suffixes in (".index.json", ".safetensors", hub.WEIGHT_SUFFIXES):
        names = sorted(path.name for path in folder.glob("*") if path.name.endswith(suffixes))
        if len(names) == 1:
            return folder / names[0]
        if names:
            raise FixkitError(
                f"{folder} has several weight files ({listed(names)}) and no one index for them. "
                "Name the file to load."
            )
    raise FixkitError(f"{folder} has no safetensors or torch file. Name the folder that has one.")


def _read_index(index: Path) -> dict[str, list[str]]:
    """Return the keys of each shard."""
    try:
        content = json.loads(index.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FixkitError(f"Cannot read the index {index} ({error}). Check the file.") from error
    table = content.get("weight_map") if isinstance(content, dict) else None
    if not (isinstance(table, dict) and table and all(isinstance(v, str) for v in table.values())):
        raise FixkitError(
            f"{index} is not a shard index: it has no 'weight_map' from keys to file names. "
            "Name the weights, their index or their folder."
        )
    shards: dict[str, list[str]] = {}
    for key, shard in table.items():
        shards.setdefault(shard, []).append(key)
    for shard in shards:
        spelt = PureWindowsPath(shard)  # Splits at either slash, and knows drives.
        if spelt.anchor or ".." in spelt.parts or "\0" in shard or _links_out(index.parent, shard):
            raise FixkitError(
                f"The index {index} points outside its folder, at {shard!r}. "
                "Put the shards beside the index."
            )
    return shards


def _links_out(folder: Path, shard: str) -> bool:
    folder = folder.resolve()
    path = folder / shard
    if Path(os.path.realpath(path)).is_relative_to(folder):
        return False
    # The hub cache links REPO/snapshots/REVISION/... to REPO/blobs/HASH.
    if not path.is_symlink():
        return True
    home = (path.parent / path.readlink()).parent.resolve()
    return not any(
        parent.name == "snapshots" and home == (parent.parent / "blobs").resolve()
        for parent in folder.parents
    )


def _describe_shards(index: Path) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for shard, keys in _read_index(index).items():
        held = describe_file(index.parent / shard)
        if absent := [key for key in keys if key not in held]:
            raise FixkitError(
                f"The index {index} puts {listed(absent)} in {shard}, which has no such key. "
                "Download or save the checkpoint again."
            )
        found |= {key: held[key] for key in keys}
    return found
