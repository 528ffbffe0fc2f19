"""How ``from_pretrained`` renames and fuses a checkpoint's tensors, from transformers' own tables.

transformers does not document those, and every name of them that the plugin touches is here.
"""

from __future__ import annotations

import copy
import importlib
import importlib.util
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

Read = Callable[[str], Tensor]
Conversion = Callable[[Read], dict[str, Tensor]]


def conversions(model: Any, keys: Collection[str]) -> list[Conversion]:
    """Return the conversions that take ``keys`` to tensors of ``model``.

    There are none if the keys differ from the model's names by no more than a prefix.
    """
    has_converters = importlib.util.find_spec("transformers.core_model_loading") is not None
    plan = _converted if has_converters else _renamed
    # A checkpoint that was saved through a wrapper has the wrapper's prefix on every key.
    first = min(keys)
    starts = ("", *(first[: dot.end()] for dot in re.finditer(r"\.", first)))
    prefixes = (start for start in starts if all(key.startswith(start) for key in keys))
    options = (plan(model, {key.removeprefix(prefix): key for key in keys}) for prefix in prefixes)
    return max(options, key=len)


def _converted(model: Any, keys: dict[str, str]) -> list[Conversion]:
    """transformers 5 has renamings, and converters that make tensors out of other tensors."""
    loading = importlib.import_module("transformers.core_model_loading")
    tables = importlib.import_module("transformers.conversion_mapping")
    transforms = tables.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    names, prefix = _tensors(model), model.base_model_prefix

    found: list[Conversion] = []
    inputs = defaultdict(list)
    changes = False
    for short in sorted(keys, key=loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(short, renamings, converters, prefix, names)
        as_it_is, _ = loading.rename_source_key(short, [], [], prefix, names)
        if name not in names:
            name, pattern = as_it_is, None
        changes = changes or pattern is not None or name != as_it_is
        if pattern is not None:
            inputs[name].append((keys[short], pattern))
        elif name in names:
            found.append(partial(_rename, name, keys[short]))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for name, sources in inputs.items():
        found.append(partial(_convert, model, by_pattern[sources[0][1]], name, sources))
    return found if changes else []


def _renamed(model: Any, keys: dict[str, str]) -> list[Conversion]:
    """transformers 4 has only patterns that rename the keys of its multimodal models."""
    patterns, names = getattr(model, "_checkpoint_conversion_mapping", {}), _tensors(model)
    targets = {}
    for short in keys:
        matches = (
            re.sub(old, new, short) for old, new in patterns.items() if re.search(old, short)
        )
        name = short if short in names else next(matches, short)
        if name in names:
            targets[short] = name
    if all(short == name for short, name in targets.items()):
        return []
    return [partial(_rename, name, keys[short]) for short, name in targets.items()]


def _tensors(model: Any) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return dict([*named, *model.named_buffers(remove_duplicate=False)])


def _rename(name: str, key: str, read: Read) -> dict[str, Tensor]:
    return {name: read(key)}


def _convert(
    model: Any, converter: Any, name: str, sources: list[tuple[str, str]], read: Read
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)  # It collects its inputs.
    for key, pattern in sources:
        converter.add_tensor(name, key, pattern, partial(read, key))
    made = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
