"""The little of pydantic that the config needs, on 2 and on 1.10, which Ludwig 0.10 pins."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pydantic

ModelT = TypeVar("ModelT", bound="Model")


class Problem(NamedTuple):
    """One fault of the data. ``kind`` is ``unknown``, ``ours`` (a ValueError) or ``type``."""

    kind: str
    path: tuple[str, ...]
    message: str


class _Common:
    @classmethod
    def _read(cls, data: Any) -> Any:
        """Return the data as it is to be validated."""
        return data

    @classmethod
    def _read_field(cls, name: str, value: Any) -> Any:
        """Return a field's value as it is to be validated."""
        return value

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        # A pickle of an earlier release lacks the keys that have been added since.
        stored = {**vars(self.model_construct()), **state["__dict__"]}
        super().__setstate__({**state, "__dict__": stored})  # type: ignore[misc]


if TYPE_CHECKING or not pydantic.VERSION.startswith("1."):

    class Model(_Common, pydantic.BaseModel):
        """Frozen, and with no unknown keys."""

        model_config = pydantic.ConfigDict(
            extra="forbid", frozen=True, use_attribute_docstrings=True
        )

        @pydantic.model_validator(mode="before")
        @classmethod
        def _on_data(cls, data: Any) -> Any:
            return cls._read(data)

        @pydantic.field_validator("*", mode="before")
        @classmethod
        def _on_field(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
            return cls._read_field(str(info.field_name), value)

    def fields_of(model: type[Model]) -> dict[str, Any]:
        """Return the fields by name. Each has a ``default``."""
        return model.model_fields

else:

    class Model(_Common, pydantic.BaseModel, extra="forbid", frozen=True):
        @classmethod
        def validate(cls, data: Any) -> Any:
            return super().validate(data if isinstance(data, cls) else cls._read(data))

        @pydantic.root_validator(pre=True)
        def _on_data(cls, data: Any) -> Any:
            return cls._read(data)

        @pydantic.validator("*", pre=True)
        def _on_field(cls, value: Any, field: Any) -> Any:
            return cls._read_field(field.name, value)

        model_dump = pydantic.BaseModel.dict
        model_copy = pydantic.BaseModel.copy

        @classmethod
        def model_construct(cls, _fields_set: Any = None, **values: Any) -> Any:
            return cls.construct(_fields_set, **values)

        @property
        def model_fields_set(self) -> set[str]:
            return self.__fields_set__

        @classmethod
        def model_validate(cls, data: Any) -> Any:
            return cls.validate(data)

    def fields_of(model: type[Model]) -> dict[str, Any]:
        return model.__fields__


def problems_in(error: pydantic.ValidationError) -> Iterator[Problem]:
    """Yield each fault that pydantic found."""
    for found in error.errors():
        path = tuple(str(part) for part in found["loc"] if part != "__root__")
        if found["type"] in ("extra_forbidden", "value_error.extra"):
            yield Problem("unknown", path, "")
        elif found["type"] == "value_error":
            yield Problem("ours", path, found["msg"].removeprefix("Value error, "))
        else:
            yield Problem("type", path, found["msg"][:1].upper() + found["msg"][1:])
