"""Reading a run back from its journal: its state, its events, and the requests that it made."""

import time
from collections.abc import AsyncIterator, Iterator

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.chat import ChatMessage, Definition
from callboard_protocol.errors import NotFound
from callboard_protocol.fold import fold
from callboard_protocol.journal import Line, decode_lines
from callboard_protocol.messages.feed import Delta
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.store import Entry, Mail, ReadBlob, ReadEvents, ReadFamily, ReadSession
from callboard_protocol.session import Session, window
from callboard_protocol.state import Family
from callboard_protocol.transitions import ENDED

from ..executor.context import to_summarise
from ..spec.checks import require_whole
from .engine import Engine


async def load(engine: Engine, run_id: str, at: int | None = None) -> tuple[Family, tuple[Mail, ...]]:
    """A run's family, now or as it was at one of the run's events."""
    require_whole("an event", least=0, optional=True, seq=at)
    stored = await engine.store(ReadFamily(run_id=run_id))
    lines = decode_lines(stored.events)
    [family] = fold(lines if at is None else _until(list(lines), run_id, int(at)))
    return family, stored.mail


def _until(lines: list[Line], run_id: str, at: int) -> Iterator[Line]:
    journals: dict[str, list[Line]] = {}
    for line in lines:
        if isinstance(line.fact, ev.RunStart):
            journal = journals[line.fact.run_id] = []
        journal.append(line)
    own = journals[run_id]
    if not 1 <= at <= len(own):
        raise NotFound(f"run {run_id} has events 1 to {len(own)}, so there is no event {at}")
    moment = own[at - 1].timestamp
    unborn = {line.fact.child for line in own[at:] if isinstance(line.fact, ev.ToolStarted)}
    unborn -= {line.fact.child for line in own[:at] if isinstance(line.fact, ev.ToolStarted)}
    for member, journal in journals.items():
        start = journal[0].fact
        assert isinstance(start, ev.RunStart)
        if member == run_id:
            yield from own[:at]
        elif start.parent_id is not None and (member in unborn or start.parent_id in unborn):
            unborn.add(member)
        else:
            yield from (line for line in journal if line.timestamp <= moment)


async def request(engine: Engine, run_id: str, seq: int) -> Complete:
    """The request that an `llm_request` event stands for."""
    family, _ = await load(engine, run_id, seq)
    run = family.runs[run_id]
    step = next((step for step in run.active.values() if step.request_seq == seq), None)
    if step is None or step.request is None:
        raise NotFound(f"event {seq} of run {run_id} is not an llm_request")
    session = Session()
    earlier = await engine.store(ReadSession(session_id=run.start.session_id, before=family.root.id))
    for previous in fold(decode_lines(earlier.events)):
        session.add(previous)
    history = session if run is family.root else Session()
    blob = await engine.store(ReadBlob(session_id="", hash=step.request.definition.partition(":")[0]))
    definition = Definition.model_validate_json(blob.data)
    names = {
        "agent": step.agent,
        "run_id": run_id,
        "session_id": run.start.session_id,
        "step": step.id,
        "seq": seq,
        "turn": run.replies,
    }
    if step.request.summary is not None:
        instructions, text = to_summarise(history, step, step.request.summary)
        return Complete.model_validate(
            {**names, "instructions": instructions, "messages": [ChatMessage(role="user", content=text)]}
        )
    return Complete.model_validate(
        {
            **names,
            "instructions": wording.instructions(definition, run.briefings.get(step.agent), session.pins, family.pins),
            "messages": [message for _, message in window(history, step, step.request.definition)],
            "tools": definition.tools,
            "output_schema": definition.output_schema,
            "stream": run.start.stream,
        }
    )


class EventStream:
    """Stored events in order, each once, with live deltas between them.

    What this process commits arrives through the feed. Any gap is filled from the store.
    """

    def __init__(self, engine: Engine, run_id: str, after: int, wait: bool) -> None:
        self._engine = engine
        self._run_id = run_id
        self._seq = after
        self._session_id = ""
        self._answered: dict[str | None, int] = {}
        self._streaming: set[str] = set()
        self._muted = False
        self._ended = False
        self._after_end: list[Line] = []
        self._wait = wait

    async def follow(self) -> AsyncIterator[ev.Event]:
        with self._engine.feed.watch(self._run_id, live=True) as watcher:
            watcher.stale = True
            while True:
                if watcher.overflowed:  # the rest of this reply would have a hole in it
                    watcher.overflowed, self._muted = False, True
                while self._session_id and watcher.buffer:
                    for item in watcher.take():
                        if isinstance(item, Delta):
                            if not self._muted and self._answered.get(step := item.step, 0) < item.seq:
                                self._streaming.add(step)
                                yield self._delta(step, item.kind, item.text)
                            continue
                        for event in self._committed(item):
                            yield event
                        watcher.stale |= item.seq > self._seq
                if not watcher.stale:
                    await watcher.changed()
                    continue
                watcher.stale = False
                page = await self._engine.store(ReadEvents(run_id=self._run_id, after=self._seq))
                head, self._session_id = page.head, page.head.session_id
                # Deltas that came while we read belong between the events, so leave those that the feed has too.
                fed = next((item for item in watcher.buffer if isinstance(item, Entry)), None)
                for line in decode_lines(page.events):
                    if fed is not None and line.seq > fed.seq - fed.events.count("\n"):
                        break
                    for event in self._stored(line):
                        yield event
                watcher.head = head
                if self._seq < head.seq:
                    watcher.stale = True
                elif not self._wait or (head.status in ENDED and not head.mail):
                    return
                elif head.mail:
                    await self._engine.supervisor.attend(head.root_id)

    def _committed(self, entry: Entry) -> Iterator[ev.Event]:
        self._muted = False
        for line in decode_lines(entry.events):
            yield from self._stored(line)

    def _delta(self, step: str, kind: str, text: str) -> ev.Event:
        return ev.Event(
            run_id=self._run_id,
            session_id=self._session_id,
            step=step,
            seq=None,
            type=kind,
            timestamp=time.time(),
            payload={"text": text},
        )

    def _stored(self, line: Line) -> Iterator[ev.Event]:
        if line.seq != self._seq + 1:
            return
        self._seq = line.seq
        if isinstance(line.fact, ev.ModelResponse | ev.ModelFailed):
            self._answered[line.step] = line.seq
            self._streaming.discard(line.step)
        elif isinstance(line.fact, ev.ModelRequest | ev.Transition) and line.step in self._streaming:
            self._streaming.remove(line.step)  # the reply was given up, so its tokens are void
            yield self._delta(line.step, "reset", "")
        # A call can be resolved after the end, but a stream ends with `run_end` unless the run was retried.
        self._after_end.append(line)
        if not self._ended or not self._wait or isinstance(line.fact, ev.Retried):
            lines, self._after_end, self._ended = self._after_end, [], isinstance(line.fact, ev.RunEnd)
            yield from (one.event(self._run_id, self._session_id) for one in lines)
