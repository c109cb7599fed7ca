"""Many askers' work in one transaction."""

import asyncio
import gc
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import Any

from callboard_protocol.errors import ActorDied, CallboardError, StoreError
from callboard_protocol.journal import last_tag
from callboard_protocol.messages.store import Append

from ..kernel import Promise
from .database import TAKE_TURN, Job

MAX_BATCH = 1024
QUIET_TURNS, MAX_GATHER = 8, 0.05
GATHER_EACH = 0.0005
"""The wait for each asker who may be on the way. Some never are, and a busy host's turns are long."""
LARGE_BATCH = 200
MAX_SLICE = 32
"""Larger slices run slower even with no collector, and hold up the host's loop."""
OBJECTS_AN_ANSWER = 175
"""About how many an answer leads to, summed over the turns of the loop in which they live."""
LEAST_ANSWERS_A_SECOND = 1_000
"""However slowly a busy host's event loop turns."""
UNREACHABLE = "store_unreachable"
"""The code of a `StoreError` for which no request is to blame."""

Together = Callable[[Sequence[Any], str, float], Job[list[Any]]]
"""Does one kind of work for many items, given the owner and the time, with a reply or an error for each."""
Request = tuple[Together, Any, Promise[Any]]


def one_by_one(jobs: Sequence[Callable[[], Job[Any]]], owner: str, now: float) -> Job[list[Any]]:
    """For work that has no set-based form. A job may raise a `CallboardError` only before it writes."""
    yield TAKE_TURN
    replies: list[Any] = []
    for job in jobs:
        try:
            replies.append((yield from job()))
        except CallboardError as error:
            replies.append(error)
    return replies


class Batcher:
    """Whatever arrives while one transaction runs goes into the next. A lone asker never waits for company."""

    def __init__(
        self, transact: Callable[[Callable[[], Job[Any]]], Awaitable[Any]], owner: str, apart: Together | None = None
    ) -> None:
        """Work of the kind `apart` never shares a transaction with other kinds, and comes after them."""
        self._apart = apart
        self._expected = 0
        """How many asked during the last transaction, or were answered by it."""
        self._transact = transact
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Request] = deque()
        self._arrived = asyncio.Event()

    def submit(self, kind: Together, item: Any) -> Promise[Any]:
        promise: Promise[Any] = Promise(self._loop)
        self._queue.append((kind, item, promise))
        self._arrived.set()
        return promise

    def run(self, job: Callable[[], Job[Any]]) -> Promise[Any]:
        return self.submit(one_by_one, job)

    async def serve(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._queue:
                await self._gather()
                await self._commit_next()

    async def _gather(self) -> None:
        """Wait for those who were just answered, for as long as they keep coming back.

        This halves the commits. Runs then also go through the same code together, which a processor does faster.
        """
        patience = min((self._expected - len(self._queue)) * GATHER_EACH, MAX_GATHER)
        deadline, quiet = self._loop.time() + patience, 0
        while (count := len(self._queue)) < self._expected and quiet < QUIET_TURNS and self._loop.time() < deadline:
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == count else 0

    async def _commit_next(self) -> None:
        batch = [self._queue.popleft() for _ in range(min(MAX_BATCH, len(self._queue)))]
        if len(batch) >= LARGE_BATCH:
            batch.sort(key=_next_work)
        if self._apart is not None:
            await self._commit([request for request in batch if request[0] is not self._apart])
            batch = [request for request in batch if request[0] is self._apart]
        await self._commit(batch)

    async def _commit(self, batch: list[Request]) -> None:
        """It empties `batch`, so that each request is freed with its answer, before its asker makes the next."""
        groups: dict[Together, list[Request]] = {}
        for request in batch:
            if not request[2].done():
                groups.setdefault(request[0], []).append(request)
        batch[:] = chain.from_iterable(groups.values())
        if not batch:
            return

        def job() -> Job[list[Any]]:
            replies = []
            for kind, group in groups.items():
                replies += yield from kind([request[1] for request in group], self._owner, time.time())
            return replies

        try:
            replies = await self._transact(job)
        except (StoreError, ActorDied) as error:
            if len(batch) > 1 and error.code not in (UNREACHABLE, ActorDied.code):
                # Halve it until the one at fault stands alone.
                await self._commit(batch[: len(batch) // 2])
                await self._commit(batch[len(batch) // 2 :])
                return
            replies = [error] * len(batch)
        groups.clear()
        self._expected = min(len(batch) + len(self._queue), MAX_BATCH)
        await self._answer(batch, replies)

    async def _answer(self, batch: list[Request], replies: list[Any]) -> None:
        """In slices, if they are many: runs that wake together allocate together, which sets off the collector."""
        size = least = LARGE_BATCH if len(batch) < LARGE_BATCH else _slice()
        while True:
            for (_, _, promise), reply in zip(batch[:size], replies[:size], strict=True):
                if isinstance(reply, CallboardError):
                    promise.fail(reply)
                else:
                    promise.reply(reply)
            del batch[:size], replies[:size]
            if not batch:
                return
            began = self._loop.time()
            await asyncio.sleep(0)
            wanted = int((self._loop.time() - began) * LEAST_ANSWERS_A_SECOND)
            size = max(least, min(wanted, size + least))  # one slow turn may be just the garbage collector's


def _next_work(request: Request) -> str:
    """What its asker does once it is answered. A slice runs faster if all its runs go on to the same thing."""
    _, item, _ = request
    return last_tag(item.entries[-1].events) if type(item) is Append and item.entries else ""


def _slice() -> int:
    """As many answers as fit under the host's threshold for collecting garbage, since tiny slices run slowly."""
    if not gc.isenabled() or (threshold := gc.get_threshold()[0]) <= 0:
        return MAX_SLICE
    return min(math.ceil(threshold / OBJECTS_AN_ANSWER), MAX_SLICE)
