"""Takes a model's hooks off when ``torch.jit.script`` meets it, since it cannot compile them."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_METHOD = "__prepare_scriptable__"


class _Prepare:
    """Stands in for a method of one model. It follows the model into a deep copy."""

    def __init__(self, model: nn.Module, unhook: Callable[[nn.Module], None]) -> None:
        self._model, self._unhook = weakref.ref(model), unhook

    def __call__(self) -> nn.Module:
        model = self._model()
        assert model is not None
        # The plugin for plain loops wraps this, to lift the hooks only while it runs.
        if not hasattr(torch.jit._recursive.create_script_module, "__wrapped__"):
            self._unhook(model)
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> _Prepare:
        copied = memo.get(id(self._model()))
        return self if copied is None else _Prepare(copied, self._unhook)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle must load where fixkit is absent.
        return functools.partial, (operator.itemgetter(0), [self._model()])


def unhook_when_scripted(model: nn.Module, unhook: Callable[[nn.Module], None]) -> None:
    """Have ``torch.jit.script`` call ``unhook(model)`` first, unless the model prepares itself."""
    if not hasattr(type(model), _METHOD):
        vars(model)[_METHOD] = _Prepare(model, unhook)
