"""Lets Ludwig read the config of a model that it has saved."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from fixkit import Session
from fixkit_ludwig import notes, seams
from fixkit_ludwig.patching import Detour

_check_schema = Detour("check_schema")


@contextlib.contextmanager
def accepting_nulls(session: Session) -> Iterator[None]:
    """Hide the nulls that Ludwig saves and its schema rejects, while the block lasts."""
    schema = importlib.import_module("ludwig.schema.model_types.base")
    with _check_schema.through(schema, functools.partial(_check, session)):
        yield


def _check(session: Session, stock: Callable[[Any], None], config: dict[str, Any]) -> None:
    mended = config
    if session.config.init.enabled and config.get("model_type") == "llm":
        mended = _without_null(config, seams.llm_schema(), "adapters", "merge")
    stock(mended)
    if mended != config:
        session.report.add(notes.NULL_ADAPTERS)


def _without_null(values: Any, schema: dict[str, Any], key: str, *inner: str) -> Any:
    """Return ``values`` without ``key`` if that is a rejected null, or else look inside it."""
    rule = schema.get("properties", {}).get(key)
    if rule is None or not isinstance(values, dict) or key not in values:
        return values
    if values[key] is None and rule.get("type") == "object":
        return {name: value for name, value in values.items() if name != key}
    return {**values, key: _without_null(values[key], rule, *inner)} if inner else values
