"""Lets Ludwig read what it has saved: a model's config, and a quantized model's checkpoint."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from fixkit import Session
from fixkit_ludwig import findings, modes, private_api
from fixkit_ludwig.patching import ScopedPatch

_check_schema = ScopedPatch("check_schema")


@contextlib.contextmanager
def accepting_nulls(session: Session) -> Iterator[None]:
    """Inside the block, hide the nulls that Ludwig saves and its own schema rejects."""
    schema = importlib.import_module("ludwig.schema.model_types.base")
    with _check_schema.apply(schema, functools.partial(_check_without_nulls, session)):
        yield


def orphaned_scales(model: nn.Module, saved: Mapping[str, Any]) -> set[str]:
    """Return the keys of ``saved`` that describe a quantized weight which it does not hold.

    Ludwig leaves frozen weights out of a checkpoint, but not their scales, and bitsandbytes cannot
    load those alone. The model's own are the same.
    """
    layers = {
        name
        for name, module in model.named_modules()
        if (weight := module._parameters.get("weight")) is not None
        and (hasattr(weight, "quant_state") or hasattr(weight, "SCB"))
        and f"{name}.weight" not in saved
    }
    return {key for key in saved if _layer_of_scale(key) in layers}


def _check_without_nulls(
    session: Session, check_schema: Callable[[Any], None], config: dict[str, Any]
) -> None:
    cleaned = config
    if session.config.init.enabled and config.get("model_type") == "llm":
        cleaned = _without_null(config, private_api.llm_schema(), "adapters", "merge")
    if cleaned != config and not modes.may(session, findings.NULL_ADAPTERS):
        session.report.publish()  # Ludwig's error comes next.
        cleaned = config
    check_schema(cleaned)


def _without_null(values: Any, schema: dict[str, Any], key: str, *inner: str) -> Any:
    """Return ``values`` without ``key`` if that is a rejected null, or else look inside it."""
    rule = schema.get("properties", {}).get(key)
    if rule is None or not isinstance(values, dict) or key not in values:
        return values
    if values[key] is None and rule.get("type") == "object":
        return {name: value for name, value in values.items() if name != key}
    return {**values, key: _without_null(values[key], rule, *inner)} if inner else values


def _layer_of_scale(key: str) -> str | None:
    if key.endswith((".SCB", ".weight_format")):
        return key.rpartition(".")[0]
    return key.rpartition(".weight.")[0] or None
