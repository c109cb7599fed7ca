"""The `store` role: each message is routed to its logic, in a shared read or a shared commit."""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from callboard_protocol.errors import Invalid
from callboard_protocol.messages import budgets as budget_msg
from callboard_protocol.messages import memory_store, sharing
from callboard_protocol.messages import store as msg

from ..kernel import Actor, handles
from ..spec.extras import require
from . import budgets, erasure, inbox, journal, leases, memories, reads
from .batches import Batcher
from .database import Database, Job

LIVENESS_INTERVAL = 0.25


class StateStore(Actor):
    role = "store"

    def __init__(self, location: str | os.PathLike[str], vectors: bool = False) -> None:
        self._vectors = vectors
        self._location = os.fspath(location)
        self._next_liveness_check = 0.0

    async def start(self) -> None:
        self._database = database_at(self._location, self._vectors, lambda: self.system.broadcast(sharing.Changed()))
        await self._database.open()
        await self.restart()

    async def stop(self) -> None:
        await self._database.close()

    async def restart(self) -> None:
        # The database stays open: closing it would tell other runtimes that this one is dead.
        self._owner = self._database.owner
        self._reads = Batcher(self._database.read, self._owner)
        self._writes = Batcher(self._database.write, self._owner, journal.append if self._database.concurrent else None)
        self.spawn(self._reads.serve())
        self.spawn(self._writes.serve())

    @handles
    def create(self, message: msg.Create) -> Awaitable[Any]:
        return self._writes.submit(journal.create, message)

    @handles
    def append(self, message: msg.Append) -> Awaitable[Any]:
        return self._writes.submit(journal.append, message)

    @handles
    def post(self, message: msg.Post) -> Awaitable[Any]:
        return self._writes.run(lambda: inbox.post(message, time.time()))

    @handles
    async def claim(self, message: msg.Claim) -> Any:
        await self._free_orphans()
        if message.run_id is None and not await self._reads.run(lambda: leases.any_due(message, time.time())):
            return ()
        return await self._writes.run(lambda: leases.claim(message, self._owner, time.time()))

    @handles
    async def take_due(self, message: sharing.TakeDue) -> Any:
        await self._free_orphans()
        if not await self._reads.run(lambda: leases.any_due(message, time.time())):
            return ()
        return await self._writes.run(lambda: leases.take_due(message, time.time()))

    @handles
    def postpone(self, message: sharing.Postpone) -> Awaitable[Any]:
        return self._writes.run(lambda: leases.postpone(message))

    @handles
    def seize(self, message: sharing.Seize) -> Awaitable[Any]:
        return self._writes.run(lambda: leases.seize(message, self._owner))

    @handles
    def disown(self, message: msg.Disown) -> Awaitable[Any]:
        return self._writes.run(lambda: leases.disown(message, self._owner, time.time()))

    @handles
    def owned(self, message: msg.Owned) -> Awaitable[Any]:
        return self._writes.run(lambda: leases.owned(self._owner))

    @handles
    async def erase(self, message: msg.Erase) -> int:
        total = await self._exhaust(lambda: erasure.erase(message))
        await self._exhaust(lambda: erasure.erase_memories(message))
        await self._database.scrub()
        return total

    @handles
    def poll(self, message: msg.Poll) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.news(message, self._owner))

    @handles
    def read_mail(self, message: msg.ReadMail) -> Awaitable[Any]:
        return self._reads.run(lambda: inbox.read(message.run_id))

    @handles
    def read_head(self, message: msg.ReadHead) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.head(message.run_id))

    @handles
    def read_events(self, message: msg.ReadEvents) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.events(message))

    @handles
    def read_family(self, message: msg.ReadFamily) -> Awaitable[Any]:
        return self._reads.submit(reads.families, message)

    @handles
    def read_session(self, message: msg.ReadSession) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.session(message))

    @handles
    async def read_tail(self, message: msg.ReadTail) -> Any:
        end = await self._database.settled()
        return await self._reads.run(lambda: reads.tail(message, self._owner, end))

    @handles
    def read_unknown(self, message: msg.ReadUnknown) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.unknown(message))

    @handles
    def read_blob(self, message: msg.ReadBlob) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.blob(message))

    @handles
    def list_runs(self, message: msg.ListRuns) -> Awaitable[Any]:
        return self._reads.run(lambda: reads.runs(message))

    @handles
    def set_budget(self, message: budget_msg.SetBudget) -> Awaitable[Any]:
        return self._writes.run(lambda: budgets.set_limits(message, time.time()))

    @handles
    def read_budget(self, message: budget_msg.ReadBudget) -> Awaitable[Any]:
        return self._reads.run(lambda: budgets.read(message.name))

    @handles
    def reserve(self, message: budget_msg.Reserve) -> Awaitable[Any]:
        return self._writes.run(lambda: budgets.reserve(message))

    @handles
    def settle(self, message: budget_msg.Settle) -> Awaitable[Any]:
        return self._writes.run(lambda: budgets.settle(message))

    @handles
    def put_memory(self, message: memory_store.PutMemory) -> Awaitable[Any]:
        return self._writes.run(lambda: memories.put(message, time.time()))

    @handles
    def find_memories(self, message: memory_store.FindMemories) -> Awaitable[Any]:
        return self._reads.run(lambda: memories.find(message))

    @handles
    async def drop_memories(self, message: memory_store.DropMemories) -> Any:
        if message.request.id is not None:
            return await self._writes.run(lambda: memories.drop(message.request))
        if total := await self._exhaust(lambda: memories.drop(message.request)):
            await self._database.scrub()
        return total

    @handles
    def read_unembedded(self, message: memory_store.ReadUnembedded) -> Awaitable[Any]:
        return self._reads.run(lambda: memories.unembedded(message))

    @handles
    def put_vectors(self, message: memory_store.PutVectors) -> Awaitable[Any]:
        return self._writes.run(lambda: memories.put_vectors(message))

    async def _exhaust(self, job: Callable[[], Job[int]]) -> int:
        total = 0
        while count := await self._writes.run(job):
            total += count
        return total

    async def _free_orphans(self) -> None:
        if time.monotonic() < self._next_liveness_check:
            return
        self._next_liveness_check = time.monotonic() + LIVENESS_INTERVAL
        others = await self._reads.run(lambda: leases.other_owners(self._owner))
        if dead := [owner for owner in others if not await self._database.is_alive(owner)]:
            await self._writes.run(lambda: leases.orphan(dead))


def database_at(location: str, vectors: bool = False, on_change: Callable[[], None] = lambda: None) -> Database:
    if location.startswith(("postgresql://", "postgres://")):
        require("asyncpg", "postgres")
        from .postgres import Postgres

        return Postgres(location, vectors, on_change)
    if not location or "://" in location:
        # The rest of a URL may hold a password.
        given = location.partition("://")[0] + "://..." if location else location
        raise Invalid(f"store={given!r} is not a store; give a file's path, ':memory:' or a postgresql:// URL")
    from .sqlite import SqliteFile, SqliteMemory

    return SqliteMemory(vectors) if location == ":memory:" else SqliteFile(location, vectors)
