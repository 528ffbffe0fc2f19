"""Finds the label tokens behind a metric in evaluation, where there is no graph to read."""

from __future__ import annotations

import inspect
import math
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SIGNATURE = inspect.signature(functional.cross_entropy)


class TokenCounter(TorchFunctionMode):
    """Notes each mean cross-entropy over class indices, with its number of label tokens."""

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is functional.cross_entropy:
            given = _SIGNATURE.bind(*args, **(kwargs or {})).arguments
            is_plain = given.get("reduction", "mean") == "mean" and given.get("weight") is None
            if is_plain and not given["target"].is_floating_point():
                tokens = (given["target"] != given.get("ignore_index", -100)).sum()
                self._means.append((result.detach().clone(), tokens))
        return result

    def tokens(self, value: Any) -> float | None:
        """Return the count if ``value`` is the only such cross-entropy of that value."""
        value = float(value)
        found = [
            float(tokens)
            for mean, tokens in self._means
            if float(mean) == value or (math.isnan(value) and not tokens)
        ]
        return found[0] if len(found) == 1 else None
