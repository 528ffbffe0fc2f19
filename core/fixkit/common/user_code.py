"""Finds the state that a forward pass could change outside the model, through the user's code.

Layers and hooks of torch, transformers and the like keep their state on the modules. Other code can
keep it anywhere. So that code is followed through each name that it uses, to the globals, class
attributes, closures and objects that it can reach. What cannot be followed rules a probe out.
A function that the user has patched into such a library is followed only if it is a ``forward``.
"""

from __future__ import annotations

import enum
import functools
import logging
import numbers
import re
import types
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

_KNOWN = re.compile(
    r"(torch|torchao|transformers|kernels|huggingface_hub|accelerate|peft|bitsandbytes|deepspeed"
    r"|flash_attn|liger_kernel|composer|llmfoundry|einops|numpy|typing_extensions|fixkit\w*"
    r"|builtins|abc|collections|contextlib|copy|dataclasses|enum|functools|inspect|itertools"
    r"|logging|math|_?operator|random|typing|_?warnings)(\..*)?"
)
_INERT = (
    *(type(None), numbers.Number, str, bytes, range, slice, type(...), enum.Enum, re.Pattern),
    *(torch.dtype, torch.device, logging.Logger, types.MemberDescriptorType),
)
_INPUT_AND_OUTPUT = {"open", "exec", "globals", "__import__"}
_MAX_OBJECTS = 20_000


@dataclass
class UserState:
    """What the user's layers and hooks can reach.

    Attributes:
        runs_user_code: Whether a forward pass runs any such code.
        objects: Containers, tensors and objects with attributes.
        attributes: Each class or dict of globals, with a name in it that may be assigned.
        cells: The variables of closures.
        problem: What could not be followed, if anything.
    """

    runs_user_code: bool = False
    objects: list[Any] = field(default_factory=list)
    attributes: list[tuple[Any, str]] = field(default_factory=list)
    cells: list[types.CellType] = field(default_factory=list)
    problem: str = ""


def find_user_state(model: nn.Module) -> UserState:
    """Follow the code that a call of ``model`` can run. Nothing of it is run."""
    return _Search(model).state


class _Search:
    """Attributes are followed only by the names that the code has, so a data set stays out."""

    def __init__(self, model: nn.Module) -> None:
        self.state = UserState()
        self._seen: dict[int, Any] = {id(module): module for module in model.modules()}
        self._queue: deque[Any] = deque()
        self._names = {"forward", "__call__", "__getattr__"}
        self._owners: list[Any] = []
        hooks = nn.modules.module
        self._add(*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values())
        for module in list(model.modules()):
            self._add(*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            self._add(*(value for value in vars(module).values() if _is_user_callable(value)))
            self._add(type(module), _class_attribute(type(module), "forward"))
            self._add_owner(module)
        limit = len(self._seen) + _MAX_OBJECTS
        while self._queue and not self.state.problem:
            self._visit(self._queue.popleft())
            if len(self._seen) > limit:
                self.state.problem = "too many objects to restore"

    def _add(self, *items: Any) -> None:
        for item in items:
            if id(item) not in self._seen and not issubclass(type(item), _INERT):
                self._seen[id(item)] = item
                self._queue.append(item)

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if kind is types.FunctionType:
            self._visit_function(item)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            self._add(getattr(item, "__func__", None), item.__self__)
        elif issubclass(kind, functools.partial):
            self._add(item.func, item.args, item.keywords)
        elif kind in (staticmethod, classmethod):
            self._add(item.__func__)
        elif kind is property:
            self._add(item.fget, item.fset)
        elif kind is weakref.ReferenceType:
            self._add(item())
        elif issubclass(kind, types.ModuleType):
            self._visit_module(item)
        elif issubclass(kind, type):
            self._visit_class(item)
        elif issubclass(kind, Tensor | torch.Generator):
            self.state.objects.append(item)
        elif issubclass(kind, dict | list | tuple | set | frozenset | deque):
            self.state.objects.append(item)
            self._add(*(dict.values(item) if isinstance(item, dict) else item))
        elif kind.__dictoffset__:
            if not kind.__module__.startswith("fixkit"):
                self.state.objects.append(item)
                self._add(kind)
                self._add_owner(item)
        elif not kind.__module__.startswith(("torch", "typing", "types")):
            self.state.problem = f"an object of type {kind.__name__}"

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        if is_known(function.__globals__.get("__name__")):  # It may wrap a function of the user's.
            self._add(*filter(_is_function, (cell.cell_contents for cell in cells)))
            return
        self.state.runs_user_code = True
        self.state.cells += cells
        self.state.objects.append(function)
        self._add(*(cell.cell_contents for cell in cells), *vars(function).values())
        self._add(function.__defaults__, function.__kwdefaults__)
        names = _names_in(function.__code__)
        for name in names:
            self.state.attributes.append((function.__globals__, name))
            self._add(function.__globals__.get(name))
        if used := names & _INPUT_AND_OUTPUT:
            self.state.problem = f"`{min(used)}`"
        new, self._names = names - self._names, self._names | names
        for owner in self._owners:
            self._look_up(owner, new)

    def _visit_module(self, module: types.ModuleType) -> None:
        if is_known(module.__name__):
            return
        if str(vars(module).get("__file__")).endswith(".py"):
            self._add_owner(module)
        else:
            self.state.problem = f"the compiled module {module.__name__}"

    def _visit_class(self, kind: type) -> None:
        known = [base for base in kind.__mro__ if is_known(base.__module__)]
        for base in kind.__mro__:
            if base not in known and not any(base is owner for owner in self._owners):
                self._add_owner(base)
                for name, value in vars(base).items():  # Known code calls what this overrides.
                    overrides = any(name in vars(other) for other in known)
                    if overrides and _is_function(value) and not _is_setup(name):
                        self._add(value)

    def _add_owner(self, owner: Any) -> None:
        self._owners.append(owner)
        self._look_up(owner, self._names)

    def _look_up(self, owner: Any, names: set[str]) -> None:
        held = vars(owner)
        if isinstance(owner, type | types.ModuleType):
            holder = owner if isinstance(owner, type) else held
            self.state.attributes += [(holder, name) for name in names]
        self._add(*(held[name] for name in names if name in held))


def is_known(module_name: object) -> bool:
    """Whether a Python module is part of torch, transformers or a library like them."""
    return bool(_KNOWN.fullmatch(str(module_name)))


def _is_function(value: Any) -> bool:
    return type(value) in (types.FunctionType, types.MethodType, functools.partial)


def _is_user_callable(value: Any) -> bool:
    """Whether it is a function or object that known code may call, such as an activation."""
    return _is_function(value) or (callable(value) and not is_known(type(value).__module__))


def _is_setup(name: str) -> bool:
    """Whether a method is one that no forward pass calls."""
    return name.startswith(("__", "_init", "from_", "save", "load", "generate", "_load", "state_"))


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*inner)
