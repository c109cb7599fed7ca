"""Feeding observers. Each is a cursor in the journal, so no run ever waits for one and nothing is buffered."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from callboard_protocol.errors import CallboardError
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.observer import Observe
from callboard_protocol.messages.store import Committed, ReadTail

from ..kernel import Actor
from .process import UNAVAILABLE

log = logging.getLogger("callboard")

POLL_INTERVAL = 0.05
RETRY_DELAY = 1.0
BATCH_TIMEOUT = 600.0
CLOSING_GRACE = 5.0


class Cursors(Actor):
    role = "cursors"

    def __init__(self, observers: Sequence[str]) -> None:
        self._observers = observers

    async def start(self) -> None:
        self._closing = asyncio.Event()
        position = (await self.system.insist("store", ReadTail())).position
        # Not spawned, since they go on for a while after this actor is told to stop.
        self._tasks = [asyncio.create_task(self._feed(address, position), name=address) for address in self._observers]

    async def stop(self) -> None:
        self._closing.set()
        _, behind = await asyncio.wait(self._tasks, timeout=CLOSING_GRACE)
        for task in behind:
            log.warning("Closing before %s has seen every event", task.get_name())
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _feed(self, address: str, position: int) -> None:
        while True:
            last_look = self._closing.is_set()
            try:
                tail = await self.system.ask("store", ReadTail(after=position))
                if tail.entries:
                    await self._show(address, tail.entries)
            except CallboardError as error:
                log.warning("Cannot feed %s, and will try again: %s", address, error)
                await asyncio.sleep(RETRY_DELAY)
                continue
            position = tail.position
            if tail.entries:
                continue
            if last_look:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._closing.wait()

    async def _show(self, address: str, entries: Sequence[Committed]) -> None:
        try:
            events = (line.event(e.run_id, e.session_id) for e in entries for line in decode_lines(e.events))
            await self.system.insist(address, Observe(events=tuple(events)), BATCH_TIMEOUT)
        except CallboardError as error:
            if error.code == UNAVAILABLE:
                raise
            log.error("Skipping a batch of events that %s failed on: %s", address, error)
