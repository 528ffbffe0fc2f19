"""Patches the methods of one object: one at a time, or through a subclass of its class.

A whole class is patched only under ``fixkit run``, with ``wrapt.wrap_function_wrapper``.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

Method = Callable[..., Any]
_set_type = vars(object)["__class__"].__set__


class Wrapped:
    """An instance attribute that calls ``wrapper(method, ...)`` in place of a method.

    It replaces an earlier ``Wrapped`` of that method. A pickle of the owner holds the unpatched
    method, except that with ``travels`` a spawned process gets the wrapper. As a context manager,
    it lasts for the block. It does not keep its owner alive: some trainers clean up when the last
    reference to them goes.
    """

    def __init__(self, owner: object, name: str, wrapper: Method, *, travels: bool = False) -> None:
        earlier = vars(owner).get(name)
        self.wrapper = wrapper
        self._owner, self._name, self._travels = weakref.ref(owner), name, travels
        self._assigned: Method | None = (
            earlier._assigned if isinstance(earlier, Wrapped) else earlier
        )
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Method:
        owner = self._owner()
        return self._assigned or functools.partial(getattr(type(owner), self._name), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Give the object its method back. If it was wrapped again since, just pass calls on."""
        self.wrapper = _pass_on
        attributes = getattr(self._owner(), "__dict__", {})
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._assigned is not None:
                attributes[self._name] = self._assigned

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": self._owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owner=weakref.ref(state["_owner"]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._travels and is_spawning():
            return super().__reduce_ex__(protocol)
        return functools.partial, (self.__wrapped__,)


def is_spawning() -> bool:
    """Whether the pickle that is being made is for a spawned process, and not for a file."""
    return get_spawning_popen() is not None


def _pass_on(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class Overrides:
    """Base of a mixin that is put before the class of one object. Its pickle keeps the mixin."""

    @classmethod
    def put_on(cls, instance: object, stock: type | None = None) -> None:
        """Mix this class into ``instance``. ``stock`` is the base class, by default its own."""
        bases: list[type] = [cls, stock or instance.__class__]
        _set_type(instance, _subclass(*bases))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by ``type(instance)(...)``, which means a new object of the unpatched class.
        base: Any = type(self).__bases__[1]
        _set_type(self, base)
        base.__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, vars(self)


@functools.cache
def _subclass(overrides: type, base: type) -> type:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (overrides, base), names)


def _blank(overrides: type, base: type) -> Any:
    # Pickles refer to this function by name.
    return object.__new__(_subclass(overrides, base))
