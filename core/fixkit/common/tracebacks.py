"""Reads the calls that an error passed through. Their variables are the evidence of its cause."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def frames_of(error: BaseException) -> list[FrameType]:
    """Return the failed calls, from the one that raised outwards, and then their callers."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    while frames and frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames


def calls_of(error: BaseException, *names: str) -> Iterator[dict[str, Any]]:
    """Yield the variables of each failed call of a function with one of these names, or of any."""
    for frame in frames_of(error):
        if not names or frame.f_code.co_name in names:
            yield dict(frame.f_locals)


def objects_in(error: BaseException, kind: type[T]) -> Iterator[T]:
    """Yield each ``self`` of this class whose method the error left, the innermost first."""
    for variables in calls_of(error):
        if issubclass(type(variables.get("self")), kind):  # isinstance would wake a lazy proxy.
            yield variables["self"]


def values_in(error: BaseException, kind: type[T]) -> Iterator[T]:
    """Yield each variable of this class in the failed calls, once, the innermost first."""
    values = (value for variables in calls_of(error) for value in variables.values())
    yield from {id(value): value for value in values if issubclass(type(value), kind)}.values()
