"""Messages between processes: one JSON object a line. See docs/protocol.md."""

import importlib
import json
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from . import errors, messages
from .base import Frozen, Message
from .codec import clean, dumps, plain
from .errors import CallboardError, Invalid

VERSION = 1
MAX_LINE = 256 * 2**20
"""Room for the largest input or tool result that a runtime takes."""
CANCELLED = "cancelled"
EVERYONE = "*"

Kind = type[Message[Any]]
Id = Annotated[int, Field(ge=0, lt=2**53)]


class Hello(Frozen):
    """The host's first line."""

    type: Literal["hello"] = "hello"
    version: int
    role: str
    peers: tuple[str, ...]
    """The addresses that the child may ask."""
    inner: str | None
    """For a wrapper, the address of what it wraps."""
    max_line: int
    """The most bytes that a line may have, in either direction."""


class Ready(Frozen):
    """The child's answer to `hello`, once it can take messages."""

    type: Literal["ready"] = "ready"
    version: int
    handles: tuple[str, ...]


class Request(Frozen):
    """A message. With an `id` it gets exactly one `reply` or `error`; without, none."""

    type: Literal["ask"] = "ask"
    id: Id | None = None
    to: str = ""
    """From the child: one of `peers`, or "*" to tell all who handle it."""
    tag: str
    body: Any = Field(default_factory=dict)
    timeout: Annotated[float, Field(gt=0)] | None = 90
    """From the child: seconds after which the host answers with an error."""


class Answer(Frozen):
    type: Literal["reply"] = "reply"
    id: Id
    value: Any = None


class Refusal(Frozen):
    type: Literal["error"] = "error"
    id: Id
    code: str
    message: str = ""
    kind: str | None = None
    """The code of the error's class, where `code` is more specific."""

    @classmethod
    def of(cls, id: int, error: CallboardError) -> "Refusal":
        return cls(id=id, code=clean(error.code), message=clean(str(error)), kind=type(error).code)

    def error(self) -> CallboardError:
        return _ERRORS.get(self.kind or self.code, CallboardError)(self.message, code=self.code)


class Cancel(Frozen):
    """The asker has stopped waiting. The ask must still be answered, if only with the error `cancelled`."""

    type: Literal["cancel"] = "cancel"
    id: Id


Frame = Hello | Ready | Request | Answer | Refusal | Cancel

_ERRORS = {kind.code: kind for kind in CallboardError.__subclasses__() if kind.__module__ == errors.__name__}


@cache
def kinds() -> Mapping[str, Kind]:
    """Every message of the protocol, by tag."""
    found = {}
    for module in pkgutil.iter_modules(messages.__path__, f"{messages.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Message) and hasattr(value, "tag"):
                found[value.tag] = value
    return dict(sorted(found.items()))


@cache
def reply_type(kind: Kind) -> TypeAdapter[Any]:
    bases = (base for ancestor in kind.__mro__ for base in vars(ancestor).get("__orig_bases__", ()))
    [reply] = next(get_args(base) for base in bases if get_origin(base) is Message)
    return TypeAdapter(reply)


@cache
def frame_type() -> TypeAdapter[Frame]:
    return TypeAdapter(Annotated[Frame, Field(discriminator="type")])


def encode(frame: Frame) -> bytes:
    """Raises `ValueError` for a value that JSON cannot carry."""
    return frame.__pydantic_serializer__.to_json(frame) + b"\n"


def decode(line: bytes) -> Frame:
    """Raises `ValueError` if the line is no frame."""
    try:
        return frame_type().validate_json(line, strict=True)
    except ValidationError:
        pass
    # JavaScript writes half a surrogate pair without complaint, and a tool that ran must not be lost over it.
    try:
        return frame_type().validate_json(dumps(plain(json.loads(line.decode(errors="replace")))), strict=True)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_message(tag: str, body: Any) -> Message[Any]:
    if tag not in kinds():
        raise Invalid(f"there is no message {tag[:100]!r}")
    try:
        return kinds()[tag].model_validate_json(dumps(body), strict=True, extra="forbid")
    except ValidationError as error:
        raise Invalid(f"a malformed {tag}: {_first_fault(error)}") from None


def read_reply(kind: Kind, value: Any, sender: str) -> Any:
    """What a plug-in answered, as a fresh value of the reply's type with only plain JSON inside."""
    expected = reply_type(kind)
    if expected.core_schema["type"] == "none":
        return None
    try:
        return expected.validate_json(dumps(plain(value)), strict=True, extra="forbid")
    except ValidationError as error:
        fault = f"{sender} gave a bad reply to {kind.tag}: {_first_fault(error)}"
        raise CallboardError(fault, code="bad_reply") from None


def _first_fault(error: ValidationError) -> str:
    """Without the value itself, which may be a secret."""
    fault = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, fault['loc']))[:200] or 'the value'}: {fault['msg'][:200]}"


class Lines:
    """Cuts a stream into lines, holding no more than one line's worth."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. Raises `Invalid` at one that is over the limit."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._start:
            lines[0], self._start = bytes(self._start) + lines[0], bytearray()
        self._start += rest
        if max([len(self._start), *map(len, lines)]) > self._limit:
            raise Invalid(f"sent a line of more than {self._limit} bytes")
        return lines
