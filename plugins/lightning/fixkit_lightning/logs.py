"""Turns what a step logs for each part of a batch into one ``log`` call for each name."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.adapting import Method, Wrapped

Calls = dict[str, dict[str, Any]]
"""The arguments of ``log``, by the name that was logged."""


class PartLogs:
    """Holds a module's ``log`` calls back. With ``sync_dist``, each would be a collective."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @contextlib.contextmanager
    def recording(self) -> Iterator[Calls]:
        """Yield the calls that the block makes."""
        calls: Calls = {}
        signature = inspect.signature(self._module.log)
        places = [name for name, p in signature.parameters.items() if p.kind != p.VAR_POSITIONAL]

        def record(_: Method, /, *args: Any, **kwargs: Any) -> None:
            names = ["name", "value", *places[2:]]
            call = {**dict(zip(names, args, strict=False)), **kwargs}
            if isinstance(call["value"], Tensor):
                call["value"] = call["value"].detach().clone()
            calls[call.pop("name")] = call

        with Wrapped(self._module, "log", record):
            yield calls

    def replay(self, parts: Sequence[Calls], sizes: Sequence[int], known: dict[str, Any]) -> None:
        """Log each name once: its value in ``known``, or else the parts' values, reduced."""
        for name in dict.fromkeys(name for calls in parts for name in calls):
            places = [place for place, calls in enumerate(parts) if name in calls]
            calls = [parts[place][name] for place in places]
            counts = [parts[place][name].get("batch_size") or sizes[place] for place in places]
            values = [call["value"] for call in calls]
            if not isinstance(values[-1], Tensor | int | float):  # A Metric has seen every part.
                value = values[-1]
            elif name in known:
                value = known[name]
            else:
                value = _reduced(values, counts, calls[-1].get("reduce_fx", "mean"))
            others = {key: item for key, item in calls[-1].items() if key != "value"}
            self._module.log(name, value, **{**others, "batch_size": sum(counts)})


def logged_losses(
    parts: Sequence[Calls], losses: Sequence[Tensor | None], total: Tensor | None
) -> dict[str, Tensor]:
    """Return ``total``, the batch's loss, under each name that every part logged its loss as."""
    pairs = list(zip(parts, losses, strict=True))
    return {
        name: total.detach()
        for name in {name for calls in parts for name in calls}
        if total is not None
        and all(_is_same(calls[name]["value"], loss) for calls, loss in pairs if name in calls)
    }


def _is_same(value: Any, loss: Tensor | None) -> bool:
    if not isinstance(value, Tensor | int | float):
        return False
    return loss is None or bool(torch.as_tensor(value).to(loss).isclose(loss, equal_nan=True).all())


def _reduced(values: Sequence[Any], counts: Sequence[int], reduce: Any) -> Any:
    name = getattr(reduce, "__name__", reduce).lower()
    if name in ("sum", "max", "min"):
        return {"sum": sum, "max": max, "min": min}[name](values)  # type: ignore[operator]
    return sum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)
