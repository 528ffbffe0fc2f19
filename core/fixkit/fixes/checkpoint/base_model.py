"""Compares a transformers model with the files that it came from. Nothing is downloaded."""

import importlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fixkit.common.checkpoint import open_source
from fixkit.common.conversion import FindConversions, pretrained_models
from fixkit.common.meta_replica import is_pretrained
from fixkit.errors import FixkitError
from fixkit.fixes.checkpoint.contents import Contents, in_layout_of, model_file
from fixkit.fixes.checkpoint.weights import Weight


def vocabulary_sizes(model: Any) -> tuple[int, int] | None:
    """Return the vocabulary's size in the model's files and in the model, if both are known."""
    if (folder := _folder_of(model)) is None:
        return None
    try:
        saved = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    config = model.config
    if getattr(config, "text_config", None) is not None:
        config, saved = config.text_config, saved.get("text_config") or saved
    old, new = saved.get("vocab_size"), getattr(config, "vocab_size", None)
    return (old, new) if isinstance(old, int) and isinstance(new, int) else None


def may_be_resized(model: nn.Module) -> bool:
    """Whether PEFT may save the embeddings. It can ask the hub for a config that is not here."""
    sizes = [vocabulary_sizes(part) for part in pretrained_models(model).values() if _name_of(part)]
    return any(pair is None or pair[0] != pair[1] for pair in sizes)


def new_weights(model: nn.Module, weights: Sequence[Weight], find: FindConversions) -> list[Weight]:
    """Return those of ``weights`` that ``from_pretrained`` would draw at random again."""
    found: list[Weight] = []
    for prefix, part in pretrained_models(model).items():
        names = {
            name.removeprefix(prefix).replace("base_layer.", ""): weight
            for weight in weights
            for name in weight.names
            if name.startswith(prefix) and weight.in_base and weight.tensor.ndim > 1
        }
        try:
            found += _not_in_files(part, names, find) if names else []
        except FixkitError:  # Files that cannot be read show nothing.
            continue
    return found


def _not_in_files(model: Any, names: dict[str, Weight], find: FindConversions) -> list[Weight]:
    folder = _folder_of(model)
    if folder is None or (path := model_file(folder)) is None:
        return []
    weights = list(dict.fromkeys(names.values()))
    stored = in_layout_of(model, open_source(path), names, find)
    contents = Contents(weights, lambda: list(stored.values()))
    contents.add(stored, names)
    if 2 * len(contents.found) < len(weights):  # The files are in a layout that is not known.
        return []
    old, size = vocabulary_sizes(model) or (0, 0)
    explained = {names[name] for name in _with_other_source(model, names, list(stored))}

    def is_new(weight: Weight) -> bool:
        shape = weight.tensor.shape
        if weight in explained or (old != size and size in shape):  # Resizing has its own check.
            return False
        if tensors := contents.found.get(weight):  # As after ignore_mismatched_sizes=True.
            is_float = tensors[0].dtype.is_floating_point
            return is_float and math.prod(tensors[0].shape) != math.prod(shape)
        return not contents.has_values_of(weight)

    return list(filter(is_new, weights))


def _with_other_source(model: Any, names: dict[str, Weight], keys: list[str]) -> Iterator[str]:
    """Yield the names that a checkpoint of this model is not expected to have as they are."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())
    if model.base_model is model:  # Nothing in a model without a head reads its pooler.
        patterns.append(r"^pooler\.")
    patterns += [  # Such as a vision tower that the constructor loads.
        f"^{re.escape(path)}\\."
        for path, module in model.named_modules()
        if is_pretrained(module) and _name_of(module) not in ("", _name_of(model))
    ]
    packed = {key.rpartition("_")[0] for key in keys}  # Dequantised from NAME_blocks and the like.
    for name in names:
        if name in packed or any(re.search(pattern, name) for pattern in patterns):
            yield name


def _name_of(model: Any) -> str:
    return str(getattr(model.config, "_name_or_path", None) or "")


def _folder_of(model: Any) -> Path | None:
    """Return the local folder, or the snapshot in the hub's cache, that the model names."""
    if not (name := _name_of(model)):
        return None
    if Path(name).is_dir():
        return Path(name)
    revision = getattr(model.config, "_commit_hash", None)
    try:
        hub = importlib.import_module("huggingface_hub")
        cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, ValueError):  # The second for a path that is gone.
        return None
    return Path(cached).parent if isinstance(cached, str) else None
