"""The other end of a `Subprocess`: one Python actor, for which the runtime's actors seem to be next door."""

import asyncio
import os
import sys
from functools import partial
from typing import Any, BinaryIO

from callboard_protocol import wire
from callboard_protocol.base import Message
from callboard_protocol.errors import ActorDied, Invalid

from ..kernel import Actor, System
from ..kernel.actor import Handler
from .link import Call, Link
from .local import Wrapper

HERE = "here"


def serve_stdio(actor: Actor) -> None:
    """Run an actor for the runtime that started this process, until that runtime closes or dies.

    From here on, whatever is printed goes to stderr.
    """
    with open(os.dup(0), "rb", 0) as source, open(os.dup(1), "wb", 0) as sink, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        asyncio.run(_serve(actor, source, sink))


class _Peer(Actor):
    """An actor in the runtime's process."""

    def __init__(self, address: str, link: Link) -> None:
        self.role, self._link = address, link

    def handlers(self) -> dict[wire.Kind, Handler]:
        return dict.fromkeys(wire.kinds().values(), self._send)

    def _send(self, message: Message[Any]) -> Call:
        self._link.post(call := Call(message, self.role))
        return call


class _Outpost(System):
    """Has permits and clocks of its own, and leaves it to the runtime to know who hears a broadcast."""

    link: Link

    def tell(self, role: str, message: Message[Any]) -> None:
        self.link.post(wire.Request(to=role, tag=message.tag, body=message))

    def broadcast(self, message: Message[Any]) -> None:
        self.tell(wire.EVERYONE, message)


async def _serve(actor: Actor, source: BinaryIO, sink: BinaryIO) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(partial(asyncio.StreamReaderProtocol, reader), source)
    transport, flow = await loop.connect_write_pipe(partial(asyncio.StreamReaderProtocol, asyncio.StreamReader()), sink)
    system = _Outpost(on_failure=lambda _: reader.set_exception(ConnectionAbortedError()))
    link = system.link = Link(
        "the runtime",
        reader,
        asyncio.StreamWriter(transport, flow, None, loop),
        lambda request: system.ask(HERE, wire.read_message(request.tag, request.body), None),
        max_line=sys.maxsize,
    )
    serving = asyncio.create_task(link.run())
    starting = asyncio.create_task(_start(actor, system))
    serving.add_done_callback(lambda _: starting.cancel())
    try:
        await asyncio.wait([starting])
        if not starting.cancelled():
            starting.result()
            await asyncio.wait([serving])
    finally:
        link.close(ActorDied("the runtime has gone"))
        await system.stop()
    # A tool that ignores cancellation would keep `asyncio.run` from ever returning, with nobody left to kill it.
    loop.call_later(1, os._exit, 0)


async def _start(actor: Actor, system: _Outpost) -> None:
    link = system.link
    hello = await link.greeting
    wraps = isinstance(actor, Wrapper)
    if not isinstance(hello, wire.Hello) or hello.role != actor.role or bool(hello.inner) != wraps:
        wanted = f"role={actor.role!r}, wraps={wraps}"
        raise Invalid(f"{type(actor).__name__} must be started by Subprocess(..., {wanted})")
    link.max_line = hello.max_line
    if isinstance(actor, Wrapper) and hello.inner is not None:
        actor.inner_address = hello.inner
    for address in hello.peers:
        await system.start(_Peer(address, link))
    await system.start(actor, HERE)
    tags = (kind.tag for kind in actor.handlers() if kind in wire.kinds().values())
    link.post(wire.Ready(version=wire.VERSION, handles=tuple(tags)))
