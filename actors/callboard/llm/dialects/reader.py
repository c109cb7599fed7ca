"""What every protocol's responses have in common. On a malformed body a reader may raise anything."""

import json
from typing import Any

import pydantic_core

from callboard.spec.model import Emit
from callboard_protocol.base import trusted
from callboard_protocol.chat import Finish, Reply, ToolCall, Usage
from callboard_protocol.codec import clean, plain

from .. import schemas
from .writer import Head, Json, Writer, encode

MAX_COUNT = 10**12

_call, _reply, _usage = trusted(ToolCall), trusted(Reply), trusted(Usage)


class Reader:
    """Gathers one response."""

    def __init__(self, writer: Writer, head: Head, emit: Emit) -> None:
        self.writer = writer
        self.head = head
        self.emit = emit
        self.finish: Finish | None = None
        self.usage: Json = {}

    def whole(self, body: Any) -> None:
        """Take a response that was not streamed."""
        raise NotImplementedError

    def event(self, data: Any) -> bool:
        """Take one event of a stream, and say whether it is the last."""
        raise NotImplementedError

    def reply(self) -> Reply:
        raise NotImplementedError

    def tidy(self, text: str) -> str:
        return self.writer.secrets.strip(clean(text))

    def call(self, call_id: Any, name: Any, arguments: Any) -> ToolCall:
        if type(arguments) is not str:
            arguments = "" if arguments is None else encode(arguments).decode()
        return _call(
            id=clean(str(call_id or "")),
            name=self.head.names.get(name) or clean(name or ""),
            arguments=self.tidy(arguments),
        )

    def build(
        self,
        text: str,
        calls: list[ToolCall],
        counts: tuple[Any, ...],
        *,
        reasoning: str = "",
        refusal: str = "",
        state: Any = None,
        cost: Any = None,
    ) -> Reply:
        """`counts` are those of `Usage`, in its order."""
        finish = self.finish or "stop"
        if finish == "refusal" or (refusal and finish != "length"):
            finish, calls = "refusal", []  # whatever it began to call must not run
        elif calls and finish == "stop":
            finish = "tool_calls"
        if text:
            text = self.tidy(text)
            if self.head.typed and finish == "stop":
                text = schemas.answer(text, self.head.wrapped)
        return _reply(
            text=text or "",
            calls=tuple(calls),
            finish=finish,
            refusal=self.tidy(refusal) if refusal else None,
            reasoning=self.tidy(reasoning) if reasoning else None,
            opaque={"by": self.writer.maker, "state": plain(state)} if state else None,
            model=self.writer.model.name,
            usage=self._usage(counts, cost),
        )

    def _usage(self, counts: tuple[Any, ...], charged: Any) -> Usage:
        read, written, cached, cache_write, reasoning = numbers = [count(value) if value else 0 for value in counts]
        model, cost = self.writer.model, None
        if type(charged) in (int, float) and 0 <= charged < MAX_COUNT and not model.given_price:
            cost = float(charged)
        elif any(numbers) and (price := model.price_for(read)):
            cost = price.of(read, written, cached, cache_write)
        return _usage(
            input_tokens=read,
            output_tokens=written,
            cached_tokens=cached,
            cache_write_tokens=cache_write,
            reasoning_tokens=reasoning,
            cost=cost,
        )


def count(value: Any) -> int:
    """A token count. A good reply is not thrown away over a bad one."""
    return int(value) if type(value) in (int, float) and 0 < value < MAX_COUNT else 0


def decode(data: bytes) -> Any:
    try:
        return pydantic_core.from_json(data)
    except ValueError:  # servers cut tokens in the middle of a character, which only this parser forgives
        return json.loads(data.decode(errors="replace"), strict=False)
