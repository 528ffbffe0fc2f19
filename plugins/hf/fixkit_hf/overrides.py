"""Wraps methods of one object, by giving it a subclass of its class.

Wrappers stored on the instance would form a cycle, and keep a dropped trainer's model and optimizer
in memory until the garbage collector ran.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_set_type = vars(object)["__class__"].__set__


class Around:
    """A descriptor that calls ``wrapper(instance, method, ...)`` in place of a method.

    ``method`` is the class's own, or whatever the user assigns on the instance, before or after.
    """

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return getattr(owner.__bases__[1], self._name)
        method = own_method(instance, self._name)
        return functools.update_wrapper(functools.partial(self._wrapper, instance, method), method)

    def __set__(self, instance: Any, method: Any) -> None:
        vars(instance)[self._name] = method

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]


class Overrides:
    """Base of a class of ``Around`` attributes. Its instances still report their own class."""

    @classmethod
    def put_on(cls, instance: object) -> None:
        """Put this class before the class of ``instance``."""
        bases: list[type] = [cls, instance.__class__]
        _set_type(instance, _subclass(*bases))

    @property
    def __class__(self) -> type:
        return type(self).__bases__[1]

    @__class__.setter
    def __class__(self, new: type) -> None:
        _set_type(self, _subclass(type(self).__bases__[0], new))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by ``type(trainer)(...)``, which means a new object of the user's class.
        own: Any = self.__class__
        _set_type(self, own)
        own.__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, vars(self)


def own_method(instance: Any, name: str) -> Any:
    """Return the method that ``instance`` would have without overrides."""
    if name in vars(instance):
        return vars(instance)[name]
    return getattr(instance.__class__, name).__get__(instance)


@functools.cache
def _subclass(overrides: type, own: type) -> type:
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    return type(own.__name__, (overrides, own), names)


def _blank(overrides: type, own: type) -> Any:
    return object.__new__(_subclass(overrides, own))
