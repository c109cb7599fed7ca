"""Loading what a session's earlier runs left, without folding them all again for each new run."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from callboard_protocol.fold import fold
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.store import ReadSession, ReadUnknown
from callboard_protocol.session import Session
from callboard_protocol.state import Family

MAX_CACHED = 1_024
WORTH_CACHING = 8


class Prefix(NamedTuple):
    """A session up to one of its runs. That run is read again, since the latest can still be retried."""

    session: Session
    next_run: str
    next_started_at: float


class Sessions:
    def __init__(self, ask: Callable[[str, Any], Awaitable[Any]]) -> None:
        self._ask = ask
        self._cache: OrderedDict[str, Prefix] = OrderedDict()

    async def before(self, session_id: str, run_id: str) -> Session | None:
        """The session as `run_id` finds it, or None while an earlier run is unfinished."""
        cached = self._cache.pop(session_id, None)
        if cached and cached.session.unknown:
            unresolved = await self._ask("store", ReadUnknown(session_id=session_id))
            cached = cached if cached.session.unknown.keys() <= {call.call_id for call in unresolved} else None
        families = await self._read(session_id, cached and cached.next_run, run_id)
        if cached and families and families[0].root.started_at == cached.next_started_at:
            session = cached.session
        else:  # not cached, or erased since
            session = Session()
            families = await self._read(session_id, None, run_id) if cached else families
        if any(family.root.end is None for family in families):
            return None
        for family in families:
            if family is families[-1] and len(session.messages) >= WORTH_CACHING:
                self._cache[session_id] = Prefix(session.copy(), family.root.id, family.root.started_at)
                if len(self._cache) > MAX_CACHED:
                    self._cache.popitem(last=False)
            session.add(family)
        return session

    async def _read(self, session_id: str, since: str | None, before: str) -> list[Family]:
        stored = await self._ask("store", ReadSession(session_id=session_id, since=since, before=before))
        return list(fold(decode_lines(stored.events)))
