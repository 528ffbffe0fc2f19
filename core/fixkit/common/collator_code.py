"""Reads what a collator's own code says. Calling it on trial samples could change its state."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_MAX_FUNCTIONS = 64
_PAD_ID = re.compile(r"_?pad(_tok|_token)?(_id|_idx|_index)?|padding_(id|idx|value)")
_END_ID = re.compile(r"(^|_)(eos|eot|eod|sep|end)($|_)")


def masks_by_pad_id(collate_fn: object) -> bool:
    """Whether a collator compares tokens with the pad id, and never with the EOS id.

    Where the two ids are one, a batch cannot show which of them the collator was meant to mask.
    """
    names = [name.lower() for code in _code_of(collate_fn) for name in _compared_names(code)]
    return any(map(_PAD_ID.fullmatch, names)) and not any(map(_END_ID.search, names))


def needs_pad_id(collate_fn: object) -> bool:
    """Whether a collator computes with ``pad_token_id``, and has no way to notice that it is None.

    A comparison works with None, so it does not count.
    """
    names = ("pad_token_id", "pad_token")
    codes = [code for code in _code_of(collate_fn) if set(names) & set(code.co_names)]
    pairs = [pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code))]
    uses = [after.opname for step, after in pairs if step.argval in names]
    tests = ("JUMP", "COPY", "TO_BOOL", "UNARY_NOT")
    falls_back = any(test in use for use in uses for test in tests) or any(
        step.opname == "IS_OP" or step.opname.endswith("_NONE") or step.argval == "eos_token_id"
        for step, _ in pairs
    )
    return not falls_back and any(use != "COMPARE_OP" for use in uses)


def named_columns(collate_fn: object, columns: tuple[str, ...]) -> set[str]:
    """Return those of ``columns`` that a collator's code names."""
    constants = [constant for code in _code_of(collate_fn) for constant in code.co_consts]
    return {name for name in constants if isinstance(name, str) and name in columns}


def _compared_names(code: CodeType) -> Iterator[str]:
    """Yield the name ``b`` of each ``a == b``, ``a != b``, ``a.eq(b)`` and ``a.ne(b)``."""
    name, in_call = "", False
    for step in dis.get_instructions(code):
        if step.opname == "COMPARE_OP" and step.argval in ("==", "!="):
            yield name
        elif "CALL" in step.opname and in_call:
            in_call = False
            yield name
        name = ""
        if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
            name = str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)
            in_call = in_call or name in ("eq", "ne")


def _code_of(collate_fn: object) -> list[CodeType]:
    """Return the code of a collator, and of the methods, helpers and collators that it names."""
    found: dict[CodeType, None] = {}
    todo: list[tuple[Any, object]] = [(collate_fn, None)]
    seen = set()
    while todo and len(found) < _MAX_FUNCTIONS:
        function, owner = todo.pop()
        while isinstance(function, functools.partial):
            function = function.func
        if inspect.ismethod(function):
            owner, function = function.__self__, function.__func__
        if (id(function), id(owner)) in seen:
            continue
        seen.add((id(function), id(owner)))
        if not isinstance(function, FunctionType):
            todo += [(method, function) for method in _methods(function, "__call__")]
        else:
            codes = list(_with_inner(function.__code__))
            found.update(dict.fromkeys(codes))
            names = sorted({name for code in codes for name in code.co_names})
            todo += [(method, owner) for name in names for method in _methods(owner, name)]
            todo += [(helper, None) for helper in _helpers(function, owner, names)]
    return list(found)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _methods(owner: object, name: str) -> Iterator[Any]:
    """Yield a method, and those that it overrides for as long as each calls the next."""
    for cls in type(owner).__mro__:
        method = vars(cls).get(name)
        method = getattr(method, "__func__", method)
        if isinstance(method, FunctionType):
            yield method
            if name not in method.__code__.co_names:
                return


def _helpers(function: FunctionType, owner: object, names: list[str]) -> Iterator[Any]:
    held = getattr(owner, "__dict__", {})
    yield from (held[name] for name in names if "collat" in name and callable(held.get(name)))
    values = [scope[n] for scope in (function.__globals__, held) for n in names if n in scope]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable is not set yet.
            continue
    for value in values:
        if isinstance(value, FunctionType):
            if value.__module__ == function.__module__:
                yield value
        elif "collat" in type(value).__name__.lower():
            yield value
