"""What every protocol's requests have in common.

A message's bytes depend only on that message and the model. So they are made once and kept on the message,
and the start of a request is the same at every turn, which prompt caches and signed reasoning both need.
"""

import base64
import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import orjson
import pydantic_core

from callboard.spec.model import Model
from callboard_protocol.chat import ChatMessage, FileRef, ToolSpec, parse_arguments
from callboard_protocol.codec import digest, dumps, plain
from callboard_protocol.messages.llm import Complete

from .. import schemas
from ..endpoint import Endpoint
from ..schemas import Schema

log = logging.getLogger("callboard")

Json = dict[str, Any]

LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
ALIAS_ENDING = re.compile(r"__[0-9a-f]{10}$")
TEXT_FILES = ("text/", "application/json", "application/xml")
MAX_HEADS = 256
FILE_SIZE_AS_TEXT = 4000
EMPTY = "(empty)"
"""Stands in for a user's empty message where the provider refuses one."""


class Attachment(NamedTuple):
    media_type: str
    name: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(slots=True)
class Head:
    """The part of a request that stays the same from turn to turn."""

    tools: tuple[ToolSpec, ...]
    names: dict[str, str]
    """Each tool's name, by what the model knows it as."""
    limit: int | None
    typed: bool = False
    wrapped: bool = False
    guidance: str = ""
    """Added to the instructions."""
    fields: bytes = b""
    """A JSON object, left open."""


class Prepared(NamedTuple):
    writer: "Writer"
    body: bytes
    head: Head
    size: int
    """That of the body, with each file counted as a page of text."""


class Writer:
    headers: ClassVar[dict[str, str]] = {}
    files_in_results: ClassVar[bool] = True
    signs_prefix: ClassVar[bool] = False
    """Whether reasoning state is void once anything before it has been edited."""

    def __init__(self, model: Model, endpoint: Endpoint) -> None:
        self.model = model
        self.provider = endpoint.provider
        self.official = endpoint.official
        self.secrets = endpoint.secrets
        self.maker = digest(urlsplit(endpoint.origin).hostname or "")[:6]
        """Marks reasoning state, since two hosts may serve a model under one name."""
        self._is_legal_id = re.compile(self.provider.call_id).fullmatch
        self._heads: dict[tuple[Any, ...], Head] = {}

    # What each protocol defines.

    def path(self, stream: bool) -> str:
        raise NotImplementedError

    def fields(self, head: Head, choice: str | None, stream: bool) -> Json:
        """Everything but the instructions, the messages and the output's schema. None means absent."""
        raise NotImplementedError

    def typed_fields(self, head: Head, schema: Schema) -> Json:
        """The fields that ask for typed output. It may also `guide` the model."""
        raise NotImplementedError

    def user(self, text: str, files: Sequence[Attachment]) -> list[Json]:
        raise NotImplementedError

    def assistant(self, message: ChatMessage, state: Any) -> list[Json]:
        raise NotImplementedError

    def result(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> list[Json]:
        raise NotImplementedError

    def conversation(self, instructions: str, messages: Sequence[ChatMessage], pieces: list[bytes]) -> list[bytes]:
        """The rest of the body, given each message's items as JSON without brackets."""
        raise NotImplementedError

    # What they share.

    def write(self, request: Complete, files: dict[str, bytes] | None) -> Prepared | None:
        """Gives None if the history has files and `files` is None."""
        messages: Sequence[ChatMessage] = request.messages
        if files is not None and not self.files_in_results:
            messages = _with_files_after_results(messages)
        pieces: list[Any] = [one.encoded if getattr(one, "encoded_by", None) is self else None for one in messages]
        excess = place = 0
        for _ in range(pieces.count(None)):
            place = pieces.index(None, place)
            message = messages[place]
            if not message.files:
                pieces[place] = self._keep(message, self._encode(message, message.content, ()))
            elif files is None:
                return None
            else:  # not kept, because files are large
                text, attachments = self._attach(message, files)
                pieces[place] = self._encode(message, text, attachments)
                excess += sum(len(file.base64) - FILE_SIZE_AS_TEXT for file in attachments)
        head = self._head(request)
        instructions = request.instructions
        if head.guidance:
            instructions = f"{instructions}\n\n{head.guidance}".lstrip()
        body = b"".join([head.fields, *self.conversation(instructions, messages, pieces)])
        return Prepared(self, body, head, len(body) - excess)

    def forget(self, messages: Sequence[ChatMessage]) -> bool:
        """Leave out these messages' reasoning state from now on. Later replies are signed without it."""
        signed = [message for message in messages if self._state(message) is not None]
        for message in signed:
            object.__setattr__(message, "stale_for", {self, *getattr(message, "stale_for", ())})
            object.__setattr__(message, "encoded_by", None)
        return bool(signed)

    def takes(self, ref: FileRef) -> bool:
        return ref.media_type.lower().startswith(self.provider.media + TEXT_FILES)

    def call_id(self, ours: str) -> str:
        if self._is_legal_id(ours):
            return ours
        return base64.b32encode(hashlib.sha256(ours.encode()).digest())[:9].decode()

    def guide(self, head: Head, schema: Schema) -> None:
        """Ask for typed output in words, for a model that is not shown the schema otherwise."""
        when = "Call tools as you need them. Your final answer" if head.tools else "Your answer"
        head.guidance = f"{when} must be JSON alone, and fit this JSON Schema:\n{dumps(schema)}"

    def as_object(self, head: Head, schema: Schema) -> Schema:
        head.wrapped = schema.get("type") != "object"
        return schemas.wrapped(schema) if head.wrapped else schema

    def _keep(self, message: ChatMessage, piece: bytes) -> bytes:
        object.__setattr__(message, "encoded", piece)
        object.__setattr__(message, "encoded_by", self)
        return piece

    def _encode(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> bytes:
        if message.role == "tool":
            items = self.result(message, text, files)
        elif message.role == "user":
            items = self.user(text, files)
        elif message.calls or text.strip():
            state = self._state(message)
            items = self.assistant(message, None if state and self in getattr(message, "stale_for", ()) else state)
        else:
            items = []
        return encode(items)[1:-1]

    def _state(self, message: ChatMessage) -> Any:
        opaque = message.opaque
        if opaque is None or (message.prefix_changed and self.signs_prefix):
            return None
        if isinstance(opaque, dict) and message.model == self.model.name and opaque.get("by") == self.maker:
            return opaque["state"]
        return None

    def _attach(self, message: ChatMessage, files: dict[str, bytes]) -> tuple[str, list[Attachment]]:
        texts, attachments = [message.content], []
        for ref in message.files:
            media_type = ref.media_type.partition(";")[0].strip().lower()
            label = f"File {ref.name or ref.hash[:8]} ({media_type}, {ref.size} bytes)"
            if ref.hash not in files or not self.takes(ref):
                log.warning("%s is told of a file that it cannot be shown (%r)", self.model.name, media_type)
                texts.append(f"[{label} cannot be shown to you.]")
            elif media_type.startswith(TEXT_FILES):
                texts.append(f"[{label}:]\n{files[ref.hash].decode(errors='replace')}")
            else:
                name = ref.name or f"{ref.hash[:8]}.{media_type.partition('/')[2]}"
                attachments.append(Attachment(media_type, name, base64.b64encode(files[ref.hash]).decode()))
        return "\n".join(filter(None, texts)), attachments

    def _head(self, request: Complete) -> Head:
        model, tools, schema = self.model, request.tools, request.output_schema
        choice = model.tool_choice if tools else None
        if choice not in (None, "auto", "none"):
            answering = not request.messages or request.messages[-1].role != "user"
            if answering or not (choice == "required" or any(tool.name == choice for tool in tools)):
                choice = None
        limit = request.max_output_tokens
        if limit is None or (model.max_output_tokens and model.max_output_tokens < limit):
            limit = model.max_output_tokens
        # A head holds on to its tools, so their ids cannot be reused while it is here.
        key = (request.stream, choice, limit, schema if schema is None else encode(schema), *map(id, tools))
        head = self._heads.get(key)
        if head is None:
            if len(self._heads) >= MAX_HEADS:
                self._heads.clear()
            head = Head(tools, {alias(tool.name): tool.name for tool in tools}, limit, typed=schema is not None)
            fields = merged({}, self.fields(head, choice, request.stream))
            if schema is not None:
                fields = merged(fields, self.typed_fields(head, schemas.rooted(schema)), verbatim=True)
            fields = merged(fields, model.extra_body)
            head.fields = encode(fields)[:-1] + (b"," if fields else b"")
            self._heads[key] = head
        return head


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # the fast encoder stops at 64 bits
        return pydantic_core.to_json(plain(value))


def merged(ours: Json, theirs: Json, verbatim: bool = False) -> Json:
    """Objects are merged and lists of tools joined. None removes a field, unless `verbatim`."""
    result = dict(ours)
    for key, value in theirs.items():
        if value is None and not verbatim:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value, verbatim)
        elif key == "tools" and isinstance(value, list):
            result[key] = [*result.get(key, ()), *value]
        else:
            result[key] = value
    return result


@lru_cache(maxsize=1024)
def alias(name: str) -> str:
    """A name that every provider takes. One that looks like an alias gets its own, so no two collide."""
    if LEGAL_NAME.fullmatch(name) and not ALIAS_ENDING.search(name):
        return name
    readable = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)
    return f"{readable[:52]}__{digest(name)[:10]}"


def declaration(tool: ToolSpec, schema_field: str) -> Json:
    described = {"description": tool.description} if tool.description else {}
    return {"name": alias(tool.name), **described, schema_field: schemas.parameters(tool.parameters)}


def arguments_object(text: str) -> Json:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        value = None
    return value if type(value) is dict else parse_arguments(text) or {}


def arguments_text(text: str) -> str:
    """What the model wrote, if that is a JSON object."""
    try:
        if type(orjson.loads(text)) is dict:
            return text
    except ValueError:
        pass
    return dumps(parse_arguments(text) or {})


class Cutter:
    """Cuts a text into the pieces that it came in. State holds their lengths, so none is stored twice."""

    def __init__(self, text: str | None) -> None:
        self._text = text or ""
        self._place = 0

    def take(self, length: int) -> str:
        self._place += length
        return self._text[self._place - length : self._place]

    def rest(self) -> str:
        return self.take(len(self._text))


def turns(roles: Sequence[bytes], pieces: Sequence[bytes], opening: bytes) -> list[bytes]:
    """Pieces joined into one turn for each stretch of a role. `opening` has a `%b` for the role's name."""
    parts: list[bytes] = []
    current = None
    for role, piece in zip(roles, pieces, strict=True):
        if not piece:
            continue
        if role is current:
            parts.append(b",")
        else:
            parts.append((b"]}," if parts else b"") + opening % role.strip())
            current = role
        parts.append(piece)
    return [*parts, b"]}"] if parts else parts


def _with_files_after_results(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The history with the files of each turn's results moved to a user message after them."""
    moved: list[ChatMessage] = []
    held: list[ChatMessage] = []
    for message in messages:
        if message.role != "tool":
            moved += held
            held = []
        elif message.files:
            held.append(ChatMessage(role="user", content=f"Files from {message.name}:", files=message.files))
            moved.append(
                ChatMessage(
                    role="tool",
                    content=message.content or "The files follow.",
                    call_id=message.call_id,
                    name=message.name,
                    is_error=message.is_error,
                )
            )
            continue
        moved.append(message)
    return moved + held
