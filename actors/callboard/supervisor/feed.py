"""Telling this process's readers that a run has moved. The journal stays the only record."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator

from callboard_protocol.errors import CallboardError, StoreError
from callboard_protocol.messages.feed import Delta, Stalled
from callboard_protocol.messages.sharing import Changed
from callboard_protocol.messages.store import Append, Entry, Head, Poll

from ..kernel import Actor, handles

POLL_INTERVAL = 0.05
MERGE_FROM, MERGED_CHARS = 1_024, 4_096
"""A reader this many items behind gets its tokens in pieces of this size."""
MAX_BUFFERED = 4_096
MAX_BUFFERED_CHARS = 4_000_000


class Watcher:
    """One reader's view. If it falls behind, its buffer is dropped and it catches up from the store."""

    def __init__(self, run_id: str, live: bool) -> None:
        self.run_id = run_id
        self.live = live
        """Whether it wants the events and deltas themselves, or only to hear that the status may have changed."""
        self.head: Head | None = None
        """What it last read from the store."""
        self.buffer: deque[Entry | Delta] = deque()
        self.buffered_chars = 0
        self.stale = False
        self.overflowed = False
        self.error: CallboardError | None = None
        self._changed = asyncio.Event()

    def push(self, item: Entry | Delta) -> None:
        self.buffered_chars += len(item.text if isinstance(item, Delta) else item.events)
        if len(self.buffer) < MERGE_FROM or not self._merged(item):
            self.buffer.append(item)
        if len(self.buffer) > MAX_BUFFERED or self.buffered_chars > MAX_BUFFERED_CHARS:
            self.take()
            self.stale = self.overflowed = True
        self._changed.set()

    def _merged(self, item: Entry | Delta) -> bool:
        last = self.buffer[-1]
        if type(last) is not Delta or type(item) is not Delta:
            return False
        if fits := (last.seq, last.kind) == (item.seq, item.kind) and len(last.text) < MERGED_CHARS:
            self.buffer[-1] = item.model_copy(update={"text": last.text + item.text})
        return fits

    def take(self) -> deque[Entry | Delta]:
        items, self.buffer, self.buffered_chars = self.buffer, deque(), 0
        return items

    def alert(self, error: CallboardError | None = None) -> None:
        self.stale, self.error = True, self.error or error
        self._changed.set()

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self.error is not None:
            raise self.error


class Feed(Actor):
    role = "feed"

    def __init__(self, is_local: Callable[[str], bool]) -> None:
        self._is_local = is_local
        self._watchers: dict[str, set[Watcher]] = {}

    async def start(self) -> None:
        self._poke = asyncio.Event()
        self.spawn(self._poll())

    @contextlib.contextmanager
    def watch(self, run_id: str, live: bool = False) -> Iterator[Watcher]:
        watcher = Watcher(run_id, live)
        self._watchers.setdefault(run_id, set()).add(watcher)
        try:
            yield watcher
        finally:
            self._watchers[run_id].remove(watcher)
            if not self._watchers[run_id]:
                del self._watchers[run_id]

    def alert_all(self, error: CallboardError | None = None) -> None:
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.alert(error)

    @handles
    def committed(self, append: Append) -> None:
        if not self._watchers:
            return
        for entry in append.entries:
            for watcher in self._watchers.get(entry.run_id, ()):
                if watcher.live:
                    watcher.push(entry)
                if entry.status is not None:
                    watcher.alert()
        if append.handled or append.release:
            for watcher in self._watchers.get(append.run_id, ()):
                watcher.alert()

    @handles
    def delta(self, delta: Delta) -> None:
        for watcher in self._watchers.get(delta.run_id, ()):
            if watcher.live:
                watcher.push(delta)

    @handles
    def stalled(self, message: Stalled) -> None:
        for watcher in self._watchers.get(message.run_id, ()):
            if not watcher.live:
                watcher.alert(StoreError(message.failure.message))

    @handles
    def changed(self, message: Changed) -> None:
        self._poke.set()

    async def _poll(self) -> None:
        """Runs that are driven elsewhere are watched through the store, less often the more there are."""
        spent = 0.0
        while True:
            await asyncio.sleep(5 * spent)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._poke.wait()
            self._poke.clear()
            began = time.monotonic()
            heads = {
                watcher.head
                for watchers in self._watchers.values()
                for watcher in watchers
                if watcher.head is not None
                and not watcher.stale
                and (watcher.head.root_id != watcher.run_id or not self._is_local(watcher.run_id))
            }
            spent = time.monotonic() - began
            with contextlib.suppress(CallboardError):
                changed = (await self.system.ask("store", Poll(watching=tuple(heads)))).changed if heads else ()
                for run_id in changed:
                    for watcher in self._watchers.get(run_id, ()):
                        watcher.alert()
