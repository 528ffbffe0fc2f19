"""Changes the methods of one object, by giving it a subclass of its class."""

from __future__ import annotations

import functools
from typing import Any

_set_type = vars(object)["__class__"].__set__


class Overrides:
    """Base of a mixin that is put before the class of one object. Its pickle keeps the mixin."""

    @classmethod
    def put_on(cls, instance: object, stock: type | None = None) -> None:
        """Put this class before the class of ``instance``, or before ``stock`` in its place."""
        bases: list[type] = [cls, stock or instance.__class__]
        _set_type(instance, _subclass(*bases))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by ``type(instance)(...)``, which means a new object of the stock class.
        stock: Any = type(self).__bases__[1]
        _set_type(self, stock)
        stock.__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, vars(self)


@functools.cache
def _subclass(overrides: type, stock: type) -> type:
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (overrides, stock), names)


def _blank(overrides: type, stock: type) -> Any:
    return object.__new__(_subclass(overrides, stock))
