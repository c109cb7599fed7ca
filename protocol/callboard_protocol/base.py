"""The two bases of every protocol type."""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar, cast

from pydantic import BaseModel, ConfigDict

R = TypeVar("R")
P = ParamSpec("P")
F = TypeVar("F", bound=BaseModel)
_SLOTS = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"


class Frozen(BaseModel):
    """An immutable value that has one JSON form."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")


def trusted(model: Callable[P, F]) -> Callable[P, F]:
    """A constructor that skips validation, for the hot path, where every value already has its field's type.

    It takes a third of the time of the real one and, unlike `model_construct`, no more for unused fields.
    """
    kind = cast(type[F], model)
    defaults = _sharing_keys({name: field.default for name, field in kind.model_fields.items()})
    names = set(defaults)
    new = object.__new__
    set_values, set_names, set_extra, set_private = (vars(BaseModel)[slot].__set__ for slot in _SLOTS)

    def construct(*_: P.args, **fields: P.kwargs) -> F:
        made = new(kind)
        set_values(made, defaults | fields)
        set_names(made, names)
        set_extra(made, None)
        set_private(made, None)
        return made

    return construct


def _sharing_keys(values: dict[str, Any]) -> dict[str, Any]:
    """An equal dict whose copies share one table of keys, and so take a third of the memory.

    CPython makes such a dict only as an instance's own, and trims its spare room with each new instance.
    """
    holder = type("Holder", (), {})
    for _ in range(32):
        instance = holder()
        for name, value in values.items():
            setattr(instance, name, value)
    return dict.copy(vars(instance))


class Message(Frozen, Generic[R]):
    """Something that one actor asks or tells another. `R` is the type of the reply.

    The tag names the message on the wire, so a class can be renamed freely.
    """

    tag: ClassVar[str]
