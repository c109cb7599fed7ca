"""A run's events as server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import pydantic_core
from sse_starlette.sse import EventSourceResponse

from callboard_protocol.errors import CallboardError
from callboard_protocol.events import Event

from ..observe.redact import Redact
from .endpoint import HEADERS
from .showing import screened

SEND_TIMEOUT = 120
BATCH_BYTES = 65_536
# Some clients split lines the Unicode way.
_LINE_BREAKS = {mark.encode(): b"\\u%04x" % ord(mark) for mark in "\x85\u2028\u2029"}


def event_stream(events: AsyncIterator[Event], redact: Redact | None) -> EventSourceResponse:
    """It ends early if the client leaves or stalls, or uvicorn begins to shut down."""
    return EventSourceResponse(_batches(events, redact), headers=HEADERS, sep="\n", send_timeout=SEND_TIMEOUT)


async def _batches(events: AsyncIterator[Event], redact: Redact | None) -> AsyncIterator[bytes]:
    """Frames that are ready together go in one write, since a write costs several times what a frame does."""
    batch = bytearray()
    filled, taken = asyncio.Event(), asyncio.Event()

    async def fill() -> None:
        # If the runtime closes or the run is erased, the client reconnects and hears why.
        with contextlib.suppress(CallboardError):
            async for event in events:
                batch.extend(_frame(event, redact))
                filled.set()
                if len(batch) >= BATCH_BYTES:
                    taken.clear()
                    await taken.wait()

    filling = asyncio.create_task(fill())
    filling.add_done_callback(lambda _: filled.set())
    try:
        while batch or not filling.done():
            await filled.wait()
            filled.clear()
            ready = bytes(batch)
            batch.clear()
            taken.set()
            if ready:
                yield ready
        filling.result()
    finally:
        filling.cancel()


def _frame(event: Event, redact: Redact | None) -> bytes:
    if redact is not None:
        if event.seq is None:  # a secret may be split between two tokens
            return b""
        event = event.model_copy(update={"payload": screened(event.payload, redact)})
    frame = b"event: %s\ndata: %s\n\n" % (event.type.encode(), pydantic_core.to_json(event))
    if not frame.isascii():
        for mark, escape in _LINE_BREAKS.items():
            frame = frame.replace(mark, escape)
    return frame if event.seq is None else b"id: %d\n%s" % (event.seq, frame)
