"""The bases of every protocol type."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Generic, ParamSpec, Self, TypeVar, cast, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass
from pydantic_core import SchemaSerializer, SchemaValidator

R = TypeVar("R")
P = ParamSpec("P")
S = TypeVar("S", bound="Slim")

_CONFIG = ConfigDict(defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")


class Frozen(BaseModel):
    """An immutable value that has one JSON form."""

    model_config = _CONFIG | {"frozen": True}


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(Field,))
class _Dataclasses(type):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
        kind: type[Any] = super().__new__(cls, name, bases, namespace)
        if "__slots__" in namespace:
            return kind
        return dataclass(kind, frozen=True, slots=True, kw_only=True, eq=False, repr=False, config=_CONFIG)


class Slim(metaclass=_Dataclasses):
    """An immutable value of a kind that is made at every step of a run, with the common methods of a model.

    Each subclass is a pydantic dataclass with slots, which takes half the memory of a `Frozen` and is three times
    as quick to read, and to make with `trusted`. What they all share is written here, since generating it slows
    the import.
    """

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_serializer__: ClassVar[SchemaSerializer]
    __pydantic_validator__: ClassVar[SchemaValidator]

    @classmethod
    def model_validate(cls, value: Any, **options: Any) -> Self:
        return cast(Self, cls.__pydantic_validator__.validate_python(value, **options))

    @classmethod
    def model_validate_json(cls, text: str | bytes, **options: Any) -> Self:
        return cast(Self, cls.__pydantic_validator__.validate_json(text, **options))

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return cast(dict[str, Any], self.__pydantic_serializer__.to_python(self, **options))

    def model_dump_json(self, **options: Any) -> str:
        return self.__pydantic_serializer__.to_json(self, **options).decode()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As with a model, `update` is not validated."""
        values = copy.deepcopy(dict(self)) if deep else dict(self)
        values.update(update or ())
        return cast(Self, _constructor(type(self))(**values))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        fields = names(type(self))
        return zip(fields, map(self.__getattribute__, fields), strict=True)

    def __eq__(self, other: object) -> bool:
        values = _getter(type(self))
        return type(other) is type(self) and values(self) == values(other)

    def __hash__(self) -> int:
        return hash(_getter(type(self))(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self)})"


class Message(Slim, Generic[R]):
    """Something that one actor asks or tells another. `R` is the type of the reply.

    The tag names the message on the wire, so a class can be renamed freely.
    """

    tag: ClassVar[str]


@cache
def names(kind: type[Slim]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@cache
def _getter(kind: type[Slim]) -> Callable[[object], object]:
    return attrgetter("__class__", *names(kind))


def trusted(kind: Callable[P, S]) -> Callable[P, S]:
    """A constructor that skips validation, for the hot path, where every value already has its field's type."""
    return cast(Callable[P, S], _constructor(cast(type, kind)))


@cache
def _constructor(kind: type[Slim]) -> Callable[..., Slim]:
    """It fills in a twin of the class that is not frozen, then changes the class.

    Like a dataclass's own methods it is compiled from text, which spares each call a loop over the fields.
    """
    thawed = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    scope: dict[str, Any] = {"_twin": type(kind.__name__, (kind,), {"__slots__": (), **thawed}), "_kind": kind}
    parameters, body = ", ".join(names(kind)), "".join(f"_new.{name} = {name}; " for name in names(kind))
    exec(f"def construct(*, {parameters}): _new = _twin(); {body}_new.__class__ = _kind; return _new", scope)
    construct: Callable[..., Slim] = scope["construct"]
    construct.__kwdefaults__ = {one.name: one.default for one in dataclasses.fields(kind) if one.default is not MISSING}
    return construct
