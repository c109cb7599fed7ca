"""A Chat Completions server for the workload, on a bare `asyncio.Protocol` so that it is never the limit."""

import asyncio
import re
import sys
from typing import Any, cast

import orjson

from .workload import latency_of, next_reply

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n"
_ENVELOPE = {"id": "chatcmpl-bench", "created": 1, "model": "bench"}
_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._buffer = bytearray()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        body_at = self._buffer.find(b"\r\n\r\n") + 4
        length = _LENGTH.search(self._buffer, 0, body_at)
        if body_at < 4 or length is None or len(self._buffer) < body_at + int(length[1]):
            return
        response, latency = respond(orjson.loads(self._buffer[body_at:]))
        self._buffer.clear()  # no client here sends a request before it has the last answer
        if latency:
            asyncio.get_running_loop().call_later(latency, self._send, response)
        else:
            self._send(response)

    def _send(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


def respond(request: dict[str, Any]) -> tuple[bytes, float]:
    """The HTTP response, and how long to hold it back."""
    messages = request["messages"]
    asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
    task = messages[asked]["content"]
    reply = next_reply(task, [message["content"] for message in messages[asked:] if message["role"] == "tool"])
    message, finish = as_message(reply), "stop" if isinstance(reply, str) else "tool_calls"
    if request.get("stream"):
        kind, body = b"text/event-stream", _stream(message, finish)
    else:
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        completion = {**_ENVELOPE, "object": "chat.completion", "choices": choices, "usage": _USAGE}
        kind, body = b"application/json", orjson.dumps(completion)
    return _HEAD % (kind, len(body)) + body, latency_of(task)


def as_message(reply: list[str] | str) -> dict[str, Any]:
    if isinstance(reply, str):
        return {"role": "assistant", "content": reply}
    calls = [
        {"id": f"call_{key}", "type": "function", "function": {"name": "lookup", "arguments": f'{{"key":"{key}"}}'}}
        for key in reply
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _stream(message: dict[str, Any], finish: str) -> bytes:
    deltas: list[dict[str, Any]] = [{"role": "assistant"}]
    deltas += ({"content": character} for character in message["content"] or "")
    deltas += ({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ())))
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": _USAGE}]
    lines = [orjson.dumps({**_ENVELOPE, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return b"".join(b"data: %b\n\n" % line for line in [*lines, b"[DONE]"])


async def serve() -> None:
    """Print the port, and serve until standard input closes, as it does however the parent ends."""
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=65_535)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
