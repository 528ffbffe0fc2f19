"""Finds the files that a path or a hub id stands for. The config imports this, so no torch."""

import functools
import glob
import importlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from fixkit.common.text import listed
from fixkit.errors import FixkitError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class HubRevision:
    """A branch, tag or commit of a hub repository."""

    repo: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"


def is_hub_id(text: str, folder: Path) -> bool:
    """Whether ``text``, seen from ``folder``, names a hub repository and not a path.

    ``outputs/typo`` is a path if ``outputs`` exists: a typo must not fetch a stranger's weights.
    """
    return (
        re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", text, re.ASCII) is not None
        and not text.endswith((*WEIGHT_SUFFIXES, ".json"))
        and not (folder / text.partition("/")[0]).exists()
    )


def find_file(source: str | os.PathLike[str] | HubRevision) -> Path:
    """Return the weight file or shard index that ``source`` names, downloaded if need be."""
    if isinstance(source, HubRevision):
        return _download(source.repo, source.revision)
    if isinstance(source, str) and is_hub_id(source, Path()):
        return _download(source)
    path = Path(source).expanduser().absolute()
    return _choose_file(path) if path.is_dir() else path


def read_index(index: Path) -> dict[str, list[str]]:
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
        parsed = PureWindowsPath(shard)  # Splits at either slash, and knows drives.
        if (
            parsed.anchor
            or ".." in parsed.parts
            or "\0" in shard
            or _links_out(index.parent, shard)
        ):
            raise FixkitError(
                f"The index {index} points outside its folder, at {shard!r}. "
                "Put the shards beside the index."
            )
    return shards


def _download(repo: str, revision: str | None = None) -> Path:
    """Fetch one set of weights, though the repository may have them in several formats."""
    try:
        hub = importlib.import_module("huggingface_hub")
        utils = importlib.import_module("huggingface_hub.utils")
    except ImportError as error:
        raise FixkitError(
            f"There is no file or folder '{repo}', and reading it as a hub id needs "
            "huggingface_hub. Correct the path, or run `pip install huggingface_hub`."
        ) from error
    # No progress bar for files that are in the cache already.
    delayed = functools.partialmethod(utils.tqdm.__init__, delay=2)
    progress = type("DelayedProgress", (utils.tqdm,), {"__init__": delayed})

    def fetch(files: Iterable[str], revision: str | None) -> Path:
        patterns = [glob.escape(name) for name in files]
        return Path(
            hub.snapshot_download(
                repo, revision=revision, allow_patterns=patterns, tqdm_class=progress
            )
        )

    cause: Exception | None = None
    for name in USUAL_FILES:
        try:
            if (path := fetch([name], revision) / name).is_file():
                if path.suffix == ".json":
                    fetch(read_index(path), revision=path.parent.name)
                return path
        except FixkitError:
            raise
        except utils.LocalEntryNotFoundError as error:  # Offline. Another format may be cached.
            cause = cause or error
        except Exception as error:  # The client's transport errors share no base class.
            cause = error
            break
    wanted = "that id" if revision is None else f"its revision '{revision}'"
    raise FixkitError(
        f"There is no file or folder '{repo}', and the hub gave no weights for {wanted}. Check the "
        "name, your access and the connection. "
        + (f"The hub client said: {cause}" if cause else f"Looked for {listed(USUAL_FILES)}.")
    ) from cause


def _choose_file(folder: Path) -> Path:
    for name in USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    for suffixes in (".index.json", ".safetensors", WEIGHT_SUFFIXES):
        names = sorted(path.name for path in folder.glob("*") if path.name.endswith(suffixes))
        if len(names) == 1:
            return folder / names[0]
        if names:
            raise FixkitError(
                f"{folder} has several weight files ({listed(names)}) and no one index for them. "
                "Name the file to load."
            )
    raise FixkitError(f"{folder} has no safetensors or torch file. Name the folder that has one.")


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
