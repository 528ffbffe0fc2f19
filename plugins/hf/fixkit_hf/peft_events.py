"""Follows PEFT's saves and merges, which a script makes itself, under any trainer or none."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import wrapt
from torch import nn

from fixkit import Finding, Report, Run, Session
from fixkit.adapting import Method, Wrapped, safety_net

_LAYERS, _ROWS = 4, 256
"""How much of a merge is measured."""

_MOST_ERROR = 0.2
"""The rounding error, as a share of the update, above which a merge gets a warning."""

_trained: weakref.WeakKeyDictionary[nn.Module, tuple[Session, list[Any]]]
_trained = weakref.WeakKeyDictionary()
_merged: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_in_trainer: ContextVar[bool] = ContextVar("in_trainer", default=False)


def follow(run: Run) -> None:
    """As training starts, note the run of each ``PeftModel``, and watch its merges."""
    if run.config.checkpoint.enabled and (session := Session.of(run.model)) is not None:
        for module in run.model.modules():
            if hasattr(type(module), "get_base_model"):
                _trained[module] = session, [weakref.ref(each) for each in run.optimizers]
            _merged.discard(module)  # It may be saved as the base of the adapter that trains now.
        _watch_merges(_quantised_layers(run.model), run.report)


def patch_classes(peft: Any) -> None:
    """Under ``fixkit run``, check every save of a trained adapter, and every merge."""
    wrapt.wrap_function_wrapper(peft.PeftModel, "save_pretrained", _save_pretrained)
    for name in ("merge_and_unload", "merge_adapter"):
        if hasattr(peft.LoraModel, name):
            wrapt.wrap_function_wrapper(peft.LoraModel, name, _merge_model)


@contextlib.contextmanager
def left_to_trainer() -> Iterator[None]:
    """Check no save inside the block: a trainer may have more files to write."""
    token = _in_trainer.set(True)
    try:
        yield
    finally:
        _in_trainer.reset(token)


def _save_pretrained(save: Method, model: Any, args: Any, kwargs: Any) -> Any:
    result = save(*args, **kwargs)
    if model in _trained and not _in_trainer.get():
        session, references = _trained[model]
        optimizers = [each for reference in references if (each := reference()) is not None]
        folder = args[0] if args else kwargs["save_directory"]
        run = session.describe(model, optimizers=optimizers)
        session.plugins.hook.fixkit_check_saved(run=run, checkpoint=folder)
    return result


def _merge_model(merge: Method, model: Any, args: Any, kwargs: Any) -> Any:
    layers = _quantised_layers(model)
    if layers and not any(isinstance(vars(each).get("merge"), Wrapped) for each in layers.values()):
        session = Session.of(model) or Session()
        if session.config.checkpoint.enabled:
            _watch_merges(layers, session.report)
    merged = merge(*args, **kwargs)
    if hasattr(type(merged), "save_pretrained"):  # merge_adapter returns nothing.
        _merged.add(merged)
        Wrapped(merged, "save_pretrained", functools.partial(_save_merged, weakref.ref(merged)))
    return merged


def _save_merged(reference: Any, save: Method, /, *args: Any, **kwargs: Any) -> Any:
    result = save(*args, **kwargs)
    model, folder = reference(), args[0] if args else kwargs["save_directory"]
    if model in _merged and os.path.isfile(os.path.join(folder, "adapter_config.json")):
        session = Session.of(model) or Session.continuing()
        has_adapter = any("base_layer" in layer._modules for layer in model.modules())
        if session.config.checkpoint.enabled and not has_adapter:
            session.report.add(_beside_adapter(folder))
            session.report.publish()
    return result


def _beside_adapter(folder: object) -> Finding:
    seen = (
        f"The merged model was saved to {folder}, which also has an adapter_config.json. "
        "from_pretrained will load that adapter, and not just the merged weights."
    )
    done = "Save the merged model to a folder of its own, or move the adapter's files out."
    return Finding("checkpoint", "warning", seen, done, "checkpoint", "merged beside adapter")


def _quantised_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the LoRA layers that quantise their weight again as they merge."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if "lora_A" in layer._modules and (base := layer._modules.get("base_layer")) is not None
        if type(base._parameters.get("weight")).__module__.startswith(("bitsandbytes", "torchao"))
    }


def _watch_merges(layers: dict[str, nn.Module], report: Report) -> None:
    for name in list(layers)[:: max(1, len(layers) // _LAYERS)]:
        wrapper = functools.partial(_merge_layer, name, weakref.ref(layers[name]), report)
        Wrapped(layers[name], "merge", wrapper)


def _merge_layer(
    name: str, reference: Any, report: Report, merge: Method, /, *args: Any, **kwargs: Any
) -> Any:
    layer, lost = reference(), "the check of the merge"
    earlier = list(layer.merged_adapters)
    with safety_net(report.add, "checkpoint", lost) as attempt:
        before = _first_rows(layer)
    result = merge(*args, **kwargs)
    merged = [adapter for adapter in layer.merged_adapters if adapter not in earlier]
    if attempt.failed or not merged:
        return result
    with safety_net(report.add, "checkpoint", lost), torch.no_grad():
        after = _first_rows(layer)
        exact = before + sum(layer.get_delta_weight(each)[:_ROWS].to(before) for each in merged)
        if any(layer.use_dora.get(each) for each in merged):  # It also scales each row.
            exact *= after.norm(dim=1, keepdim=True) / exact.norm(dim=1, keepdim=True)
        error, update = float((after - exact).norm()), float((exact - before).norm())
        if update > 0 and error > _MOST_ERROR * update:
            report.add(_rounded(name, error / update))
            report.publish()
    return result


def _first_rows(layer: Any) -> torch.Tensor:
    dequantize = importlib.import_module("peft.utils.integrations").dequantize_module_weight
    weight: torch.Tensor = dequantize(layer.get_base_layer())
    return weight.detach()[:_ROWS].to(torch.float32, copy=True)


def _rounded(name: str, share: float) -> Finding:
    seen = (
        "The adapter was merged into quantised weights, whose rounding loses much of what it "
        f"learned: in {name.rpartition('base_model.model.')[2]} the error is {share:.0%} of the "
        "update."
    )
    done = (
        "Keep the adapter unmerged, or load it onto the base model after base.dequantize() and "
        "merge there."
    )
    return Finding("checkpoint", "warning", seen, done, "checkpoint", "merge")
