"""The two bases of every protocol type."""

from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

R = TypeVar("R")


class Frozen(BaseModel):
    """An immutable value that has one JSON form."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")


class Message(Frozen, Generic[R]):
    """Something that one actor asks or tells another. `R` is the type of the reply.

    The tag names the message on the wire, so a class can be renamed freely.
    """

    tag: ClassVar[str]
