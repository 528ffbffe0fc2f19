"""Patches one object for as long as it lives, or a global function for the length of one call."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from fixkit import adapting

_STATE = "_fixkit"


class Overrides(adapting.Overrides):
    """Base of a mixin that is put before the class of one object, with its state in ``_fixkit``.

    A deep copy keeps the mixin. A pickle drops it, unless the state has ``keep_in_pickle`` set.
    """

    _fixkit: Any

    @classmethod
    def put_with_state(cls, instance: Any, state: object) -> None:
        """Put this class before the class of ``instance``."""
        vars(instance)[_STATE] = state
        cls.put_on(instance)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._fixkit.keep_in_pickle:
            return super().__reduce_ex__(protocol)
        state = {name: value for name, value in vars(self).items() if name != _STATE}
        return object.__new__, (type(self).__bases__[1],), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(type(self))
        session = self._fixkit.session
        memo[id(session)] = session
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


def unpatched_view(instance: Any, **attributes: Any) -> Any:
    """Return a shallow copy that has Ludwig's own methods, with ``attributes`` replaced."""
    kind = type(instance)
    view: Any = object.__new__(kind.__bases__[1] if isinstance(instance, Overrides) else kind)
    vars(view).update(vars(instance), **attributes)
    return view


class ScopedPatch:
    """Like ``mock.patch.object``, but only the thread inside the block sees the patch.

    Ludwig calls some functions through a module or a class, where there is no instance to wrap.
    Another model, in another thread, must still get the original.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._wrapper: ContextVar[Callable[..., Any] | None] = ContextVar(name, default=None)
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = None

    @contextlib.contextmanager
    def apply(self, owner: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
        """Call ``wrapper(function, ...)`` in place of the function."""
        with self._lock:
            if not self._users:
                self._install(owner)
            self._users += 1
        token = self._wrapper.set(wrapper)
        try:
            yield
        finally:
            self._wrapper.reset(token)
            with self._lock:
                self._users -= 1
                if not self._users:
                    setattr(owner, self._name, self._original)

    def _install(self, owner: Any) -> None:
        self._original = inspect.getattr_static(owner, self._name)
        function = getattr(owner, self._name)

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if (wrapper := self._wrapper.get()) is None:
                return function(*args, **kwargs)
            return wrapper(function, *args, **kwargs)

        is_static = isinstance(self._original, staticmethod)
        setattr(owner, self._name, staticmethod(dispatch) if is_static else dispatch)
