"""Reads what a collator's own code says. Calling it on trial samples could change its state."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_MAX_FUNCTIONS = 64
_PAD_ID = re.compile(r"_?pad(_tok|_token)?(_id|_idx|_index)?|padding_(id|idx|value)")
_STORES = ("STORE_FAST", "STORE_DEREF")
_IGNORE = -100
_IGNORE_NAME = re.compile(r"ignore|label_pad")
_END_ID = re.compile(r"(^|_)(eos|eot|eod|sep|end)($|_)")


def masks_by_pad_id(collate_fn: object) -> bool:
    """Whether a collator writes -100 where tokens equal the pad id, and never tests for the EOS id.

    Where the two ids are one, a batch cannot show which of them the collator was meant to mask.
    A comparison that only makes the attention mask says nothing about the labels.
    """
    codes = _code_of(collate_fn)
    if any(map(_END_ID.search, _compared_in(codes))):
        return False
    return any(itertools.starmap(_ignores_padding, codes.items()))


def compares_with_pad_id(collate_fn: object) -> bool:
    """Whether a collator finds the padding by its id, for the labels or the attention mask."""
    return any(map(_PAD_ID.fullmatch, _compared_in(_code_of(collate_fn))))


def needs_pad_id(collate_fn: object) -> bool:
    """Whether a collator computes with ``pad_token_id``, and has no way to notice that it is None.

    A comparison works with None, and so does a variable that is only compared.
    """
    names = {"pad_token_id", "pad_token"}
    codes = [code for code in _code_of(collate_fn) if names & set(code.co_names)]
    pairs = [pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code))]
    names |= {
        after.argval
        for step, after in pairs
        if after.opname in _STORES and names.intersection(_loaded(step)[-1:])
    }
    uses = [after.opname for step, after in pairs if names.intersection(_loaded(step))]
    tests = ("JUMP", "COPY", "TO_BOOL", "UNARY_NOT")
    falls_back = any(test in use for use in uses for test in tests) or any(
        step.opname == "IS_OP" or step.opname.endswith("_NONE") or step.argval == "eos_token_id"
        for step, _ in pairs
    )
    return not falls_back and any(use not in ("COMPARE_OP", *_STORES) for use in uses)


def named_columns(collate_fn: object, columns: tuple[str, ...]) -> set[str]:
    """Return those of ``columns`` that a collator's code names."""
    constants = [constant for code in _code_of(collate_fn) for constant in code.co_consts]
    return {name for name in constants if isinstance(name, str) and name in columns}


def _ignores_padding(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether one statement has both -100 and a comparison with the pad id, or its result."""
    results: set[str] = set()
    statement: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        statement.append(step)
        if not step.opname.startswith(("STORE_", "RETURN_", "POP_TOP")):
            continue
        loaded = [value for each in statement for value in _loaded(each)]
        names = [value for value in loaded if isinstance(value, str)]
        if any(map(_PAD_ID.fullmatch, _compared_names(statement))) or results & set(names):
            numbers = [value for value in (*loaded, *map(scope.get, names)) if type(value) is int]
            if _IGNORE in numbers or any(_IGNORE_NAME.search(name.lower()) for name in names):
                return True
            if step.opname.startswith(_STORES):
                results.add(step.argval[0] if isinstance(step.argval, tuple) else step.argval)
        statement = []
    return False


def _loaded(step: dis.Instruction) -> tuple[Any, ...]:
    """Return the names and constants that an instruction loads."""
    if not step.opname.startswith("LOAD_") or step.opname == "LOAD_CLOSURE":
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _compared_in(codes: Iterable[CodeType]) -> Iterator[str]:
    return (name for code in codes for name in _compared_names(dis.get_instructions(code)))


def _compared_names(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    """Yield the name ``b`` of each ``a == b``, ``a != b``, ``a.eq(b)`` and ``a.ne(b)``."""
    name, in_call = "", False
    for step in steps:
        if step.opname == "COMPARE_OP" and step.argval in ("==", "!="):
            yield name
        elif "CALL" in step.opname and in_call:
            in_call = False
            yield name
        name = ""
        if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
            name = str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval).lower()
            in_call = in_call or name in ("eq", "ne")


def _code_of(collate_fn: object) -> dict[CodeType, dict[str, Any]]:
    """Return the code of a collator and of the helpers that it names, each with its globals."""
    found: dict[CodeType, dict[str, Any]] = {}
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
            found.update(dict.fromkeys(codes, function.__globals__))
            names = sorted({name for code in codes for name in code.co_names})
            todo += [(method, owner) for name in names for method in _methods(owner, name)]
            todo += [(helper, None) for helper in _helpers(function, owner, names)]
    return found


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
