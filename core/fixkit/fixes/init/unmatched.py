"""Loads that were let off with ``strict=False``, and left out the tensors that they were meant for.

Such a load is often a first try, so it is reported only if its targets still have their values
when the model is used.
"""

from __future__ import annotations

import difflib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from fixkit.common.distributed import is_initialized
from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.common.tensors import is_plain
from fixkit.common.text import plural
from fixkit.report.finding import Finding, Notify

_TARGETS = 16  # So many tensors, spread over the model, are watched for a later load.
_VALUES = 8
_PEFT_TWICE = "base_model.model.base_model.model."


@dataclass
class _Miss:
    """One load's warning, with the module, attribute and first values of some of its targets."""

    finding: Finding
    targets: list[tuple[ref[nn.Module], str, Tensor]]
    said: bool = False

    def stands(self) -> bool:
        for module, attr, then in self.targets:
            now = _first_values(module(), attr)
            if now is None or now.shape != then.shape:
                continue
            if not torch.allclose(now, then, 2**-7, 2**-24, equal_nan=True):  # A cast may round.
                return False
        return True


_misses: WeakKeyDictionary[nn.Module, list[_Miss]] = WeakKeyDictionary()


class _FirstUse(TransientHook):
    """Warns in a model that is used with no trainer, and so has no report of its own."""

    fix = "init"
    notify: ClassVar[Notify | None] = None

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling():
            remove_hooks(module, _FirstUse)
            for miss in _misses.get(module, ()):
                if not miss.said and miss.stands():
                    miss.said = True
                    warnings.warn(f"fixkit: {miss.finding.message}", stacklevel=2)
                    if _FirstUse.notify is not None:
                        _FirstUse.notify(miss.finding)


def report_first_uses(notify: Notify) -> None:
    """Also send to ``notify`` the warnings that are given outside a trainer."""
    _FirstUse.notify = notify


def may_have_missed(source: Mapping[str, Any], result: Any) -> bool:
    """Whether a load left tensors out, and either dropped keys or had none."""
    if not getattr(result, "missing_keys", None):
        return False
    is_empty = not source and not is_initialized()  # A rank may be given no keys.
    return bool(getattr(result, "unexpected_keys", None)) or is_empty


def record_state_dict(model: nn.Module, source: Mapping[str, Any], result: Any) -> None:
    """Look at what a ``load_state_dict`` that ``may_have_missed`` returned."""
    missing, unexpected = result.missing_keys, result.unexpected_keys
    nested = [key for key in unexpected if _fits(source.get(key), missing)]
    if nested and len(unexpected) == len(source):
        seen = f"load_state_dict loaded nothing: the weights are under the key {nested[0]!r}."
        _record(model, missing, seen, f"Pass checkpoint[{nested[0]!r}].")
    else:
        unused = {key: source.get(key) for key in unexpected}
        # One tensor is no checkpoint. It may be a shard, or a prompt that PEFT goes on to load.
        is_lone = len(source) == 1 and isinstance(next(iter(source.values())), Tensor)
        nothing = len(unexpected) >= len(source) and not is_lone
        record_keys(model, "load_state_dict", missing, unused, nothing)


def record_keys(
    model: nn.Module,
    call: str,
    missing: Sequence[str],
    unexpected: Mapping[str, Any],
    nothing_loaded: bool,
) -> None:
    """Look at the names that ``call`` left as they were, and the keys that it did not use.

    Each such key has its tensor, or None where that is not known.
    """
    tensors = dict(_persistent(model, missing))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    stored = {key: getattr(value, "shape", None) for key, value in unexpected.items()}
    if pairs := _near_matches(shapes, stored):
        if all(_has_values(tensors[name], unexpected[key]) for name, key in pairs.items()):
            return
        name, key = next(iter(pairs.items()))
        seen = (
            f"{call} left out {plural(len(pairs), 'tensor')} that the checkpoint has under another "
            f"name: its key is {key!r} where the model's is {name!r}."
        )
        _record(model, list(pairs), seen, _wrapped_twice(key, name) or _renaming(key, name))
    elif nothing_loaded and shapes:
        given = set(stored.values())
        names = [name for name, shape in shapes.items() if shape in given] or list(shapes)
        seen = f"{call} loaded nothing: the checkpoint is empty."
        remedy = "Check the file, or rename its keys."
        if key := next(iter(unexpected), ""):
            [name] = difflib.get_close_matches(key, names, n=1, cutoff=0)
            seen = f"{call} loaded nothing: the checkpoint has keys such as {key!r}, "
            seen += f"and the model's nearest name is {name!r}."
            remedy = _wrapped_twice(key, name) or remedy
        _record(model, names, seen, remedy)


def findings(model: nn.Module) -> list[Finding]:
    """Return a warning for each such load into ``model`` that nothing has made good."""
    misses = {}
    for module in model.modules():
        if module in _misses:
            remove_hooks(module, _FirstUse)
            misses.update({id(miss): miss for miss in _misses[module]})
    return [miss.finding for miss in misses.values() if miss.stands()]


def _record(model: nn.Module, names: Sequence[str], seen: str, remedy: str) -> None:
    tensors = dict(_persistent(model, names))
    # Biases and norms start as constants, so their values would not show a later load.
    names = [name for name, tensor in tensors.items() if tensor.dim() > 1] or list(tensors)
    targets = []
    for name in names[:: max(1, len(names) // _TARGETS)]:
        path, _, attr = name.rpartition(".")
        module = model.get_submodule(path)
        if (values := _first_values(module, attr)) is not None:
            targets.append((ref(module), attr, values))
    done = f"Those tensors keep the values that they had. {remedy}"
    miss = _Miss(Finding("init", "warning", seen, done, "init.check_loads"), targets)
    for module in {alive for weak, _, _ in targets if (alive := weak()) is not None}:
        if module not in _misses:
            module.register_forward_pre_hook(_FirstUse())
        _misses.setdefault(module, []).append(miss)


def _persistent(model: nn.Module, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    return ((name, tensors[name]) for name in names if name in tensors)


def _first_values(module: nn.Module | None, attr: str) -> Tensor | None:
    """Return None for a tensor that has since been replaced, sharded or quantised."""
    tensor = getattr(module, attr, None)
    if not isinstance(tensor, Tensor) or not is_plain(tensor) or tensor.is_meta:
        return None
    first = tensor.detach()[(slice(1),) * (tensor.dim() - 1)].flatten()[:_VALUES]
    return first.to("cpu", torch.float32, copy=True)


def _has_values(tensor: Tensor, given: object) -> bool:
    """Whether loading ``given`` would have changed nothing."""
    if not all(isinstance(t, Tensor) and is_plain(t) and not t.is_meta for t in (tensor, given)):
        return False
    return torch.equal(tensor.cpu(), torch.as_tensor(given).to("cpu", tensor.dtype))


def _fits(inner: object, names: Sequence[str]) -> bool:
    """Whether ``inner`` is a state dict for these names, under any prefix."""
    keys = [key for key in inner if isinstance(key, str)] if isinstance(inner, Mapping) else []
    return bool(_near_matches(dict.fromkeys(names), dict.fromkeys(keys)))


def _near_matches(
    names: Mapping[str, torch.Size | None], keys: Mapping[str, torch.Size | None]
) -> dict[str, str]:
    """Pair a name with the one key of its shape that only adds or drops parts, as wrappers do."""
    by_ending = defaultdict(list)
    for key in keys:
        by_ending[_ending(key)].append(key)
    pairs = [
        (name, key)
        for name in names
        for key in by_ending[_ending(name)]
        if keys[key] in (None, names[name])
        if _is_within(name, key) or _is_within(key, name)
    ]
    uses = Counter(item for pair in pairs for item in enumerate(pair))
    return {name: key for name, key in pairs if uses[0, name] == uses[1, key] == 1}


def _ending(name: str) -> tuple[str, ...]:
    """Return the layer numbers and the last part, which no wrapper changes."""
    return *re.findall(r"(?<![^.])\d+(?=\.)", name), name.rpartition(".")[2]


def _is_within(short: str, long: str) -> bool:
    parts = iter(long.split("."))
    return all(part in parts for part in short.split("."))


def _wrapped_twice(key: str, name: str) -> str | None:
    if _PEFT_TWICE in name and _PEFT_TWICE not in key:
        return (
            "PEFT has wrapped the model twice. Give PeftModel.from_pretrained the base model, "
            "without get_peft_model."
        )
    if _PEFT_TWICE in key and _PEFT_TWICE not in name:
        return (
            "The adapter was saved from a model that PEFT had wrapped twice, as by a second "
            "get_peft_model. Remove one 'base_model.model.' from each key."
        )
    return None


def _renaming(key: str, name: str) -> str:
    if key.endswith(f".{name}"):
        return f"Remove the prefix {key.removesuffix(name)!r} from the keys."
    if name.endswith(f".{key}"):
        return f"Add the prefix {name.removesuffix(key)!r} to the keys, or load that submodule."
    return "Rename the keys, or load them into the model wrapped as it was when they were saved."
