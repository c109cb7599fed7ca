"""Plug-ins in this process."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from callboard_protocol.base import Message
from callboard_protocol.wire import read_reply

from ..kernel import Actor
from ..kernel.actor import Handler
from .standin import StandIn
from .work import follow

R = TypeVar("R")


class Wrapper(Actor):
    """Stands in front of the actor that has its `role`. Messages that it does not handle pass through."""

    inner_address: str
    """Set before `start`."""

    async def inner(self, message: Message[R]) -> R:
        """Ask the wrapped actor. If this is cancelled and that actor answers all the same, so does this."""
        work = follow(self.system.ask(self.inner_address, message, None))
        reply: R
        try:
            reply = await asyncio.shield(work)
        except asyncio.CancelledError:
            work.cancel()
            reply = await work
        return reply


class Local(StandIn):
    """Runs a plug-in's handlers as its own, and lets only sound replies out."""

    def __init__(self, plugin: Actor) -> None:
        super().__init__(type(plugin).__name__, getattr(plugin, "role", ""), isinstance(plugin, Wrapper))
        self.concurrency, self.mailbox_size = plugin.concurrency, plugin.mailbox_size
        self._plugin = plugin

    async def start(self) -> None:
        plugin = self._plugin
        plugin.system = self.system
        plugin.spawn = self.spawn  # type: ignore[method-assign]  # the two share one mailbox and one fate
        if isinstance(plugin, Wrapper) and self.inner is not None:
            plugin.inner_address = self.inner
        own = plugin.handlers()
        self.adopt({kind: _checked(own[kind], partial(read_reply, kind, sender=self.name)) for kind in own})
        await plugin.start()

    async def stop(self) -> None:
        await self._plugin.stop()

    async def restart(self) -> None:
        await self._plugin.restart()


def _checked(handler: Handler, read: Callable[[Any], Any]) -> Handler:
    async def later(message: Message[Any]) -> Any:
        return read(await handler(message))

    def now(message: Message[Any]) -> Any:
        outcome = handler(message)
        if isinstance(outcome, Coroutine):
            finishing = finish(outcome)
            weakref.finalize(finishing, outcome.close)  # it may be cancelled before it begins
            return finishing
        return follow(outcome, read) if asyncio.isfuture(outcome) else read(outcome)

    async def finish(outcome: Coroutine[Any, Any, Any]) -> Any:
        return read(await outcome)

    return later if asyncio.iscoroutinefunction(handler) else now
