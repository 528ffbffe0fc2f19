"""Extends ``fixkit.adapting.Overrides`` for two things that scripts do to a ``Trainer``.

They assign methods on the instance, as in ``trainer.create_optimizer = ...``, which would replace a
``Wrapped`` and hide a mixin's method. And their subclasses call ``super(self.__class__, self)``,
which recurses for ever if ``__class__`` is the generated subclass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fixkit.adapting import Overrides


class WrappedMethod:
    """A data descriptor that calls ``wrapper(instance, method, ...)`` in place of a method.

    ``method`` is the class's own, or whatever the user assigns on the instance, before or after.
    """

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return getattr(owner.__bases__[1], self._name)
        method = unpatched_method(instance, self._name)
        return functools.update_wrapper(functools.partial(self._wrapper, instance, method), method)

    def __set__(self, instance: Any, method: Any) -> None:
        vars(instance)[self._name] = method

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]


class TransparentSubclass(Overrides):
    """Base of a mixin of ``WrappedMethod`` attributes. ``__class__`` stays the unpatched class."""

    @property
    def __class__(self) -> type:
        return type(self).__bases__[1]

    @__class__.setter
    def __class__(self, new: type) -> None:
        mixin: Any = type(self).__bases__[0]
        mixin.put_on(self, new)


def unpatched_method(instance: Any, name: str) -> Any:
    """Return the method that ``instance`` would have without overrides."""
    if name in vars(instance):
        return vars(instance)[name]
    return getattr(instance.__class__, name).__get__(instance)
