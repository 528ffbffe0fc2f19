"""safetensors refuses a state dict in which two keys share memory, as tied weights do."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fixkit.common.tensors import is_plain, view_key
from fixkit.common.text import listed
from fixkit.report.finding import Finding

SETTING = "checkpoint.copy_tied"
WOULD = "save a copy under each name"


def tied_names(state: Mapping[str, Any]) -> list[str]:
    """Return each tie in a state dict, as ``a = b``."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key, value in state.items():
        if isinstance(value, Tensor) and value.numel():
            groups[view_key(value)].append(key)
    return [" = ".join(names) for names in groups.values() if len(names) > 1]


def is_about_ties(error: BaseException) -> bool:
    """Whether this reads like the error of safetensors or of ``save_pretrained``. It is a hint."""
    text = str(error)
    return isinstance(error, RuntimeError) and ("share memory" in text or "shared tensors" in text)


def untied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``state`` with a CPU copy of each tensor that shares an earlier one's memory."""
    result, seen = dict(state), set()
    for key, value in state.items():
        if isinstance(value, Tensor) and is_plain(value) and not value.is_meta:
            storage = value.device, value.untyped_storage().data_ptr()
            if storage in seen:
                result[key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            seen.add(storage)
    return result


def rescue(ties: list[str]) -> Finding:
    """Return the finding for a save that gets copies."""
    seen = f"Saving a checkpoint fails on tied tensors, which share memory: {listed(ties)}."
    done = "Saves get a copy under each name. The model stays tied."
    return Finding("checkpoint", "fixed", seen, done, SETTING, "tied", "rescued")


def explanation(ties: list[str]) -> Finding:
    """Return the warning for such a save that fixkit does not make."""
    done = (
        "Save with safetensors.torch.save_model(model, path), with torch.save, or with the "
        "save_pretrained of the transformers model inside."
    )
    return Finding("checkpoint", "warning", rescue(ties).seen, done, SETTING, "tied")
