"""A handle on one run. It holds no state of its own, so it works from any process that has the store."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, Generic

from typing_extensions import TypeVar

from callboard_protocol import decide, fold, views
from callboard_protocol.codec import as_text, plain
from callboard_protocol.commands import Approve, Command, Control, Reject, Resolve, Resume
from callboard_protocol.errors import CallboardError, NotFound
from callboard_protocol.events import Event
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.store import Post, ReadHead, ReadUnknown
from callboard_protocol.transitions import ENDED

from ..spec.checks import require_caps, require_whole
from ..supervisor.job import Job
from . import reading
from .engine import Engine
from .ids import Id, checked_id, optional_id
from .result import Result

T = TypeVar("T", default=Any)

JOURNAL_WAIT = 2.0
"""How long a stored command waits to be journalled, which takes that long only if its owner is stuck."""


class Run(Generic[T]):
    """Every command is stored before it returns. `by` names who gave it, for the journal."""

    def __init__(self, engine: Engine, run_id: str, job: Job | None = None) -> None:
        self.id = run_id
        self._engine = engine
        self._job = job

    async def result(self) -> Result[T]:
        """Wait until the run has ended or is paused."""
        engine = self._engine
        if (job := self._job) is not None:
            waited = not job.ended
            await job.wait()
            # A failed run may have been retried since, and an unknown outcome resolved.
            if job.outcome and (waited or (job.outcome.status != "failed" and not job.outcome.unknown)):
                return self._result(job.outcome)
        with engine.feed.watch(self.id) as watcher:
            while True:
                watcher.stale = False
                head = watcher.head = await engine.store(ReadHead(run_id=self.id))
                if head.mail:  # there may be no worker that would read it
                    await engine.supervisor.attend(head.root_id)
                if not head.mail and (head.status in ENDED or head.status == "paused"):
                    if job := engine.supervisor.jobs.get(self.id):
                        await job.wait()  # so that its deps have been left
                    family, mail = await reading.load(engine, self.id)
                    run = family.runs[self.id]
                    if not mail and (run.end is not None or run.status == "paused"):
                        return self._result(views.outcome(family, run))
                await watcher.changed()

    async def state(self, at: int | None = None) -> dict[str, Any]:
        """The whole run as one JSON document: now, or as of the event with `seq` equal to `at`."""
        family, _ = await reading.load(self._engine, self.id, at)
        return views.document(family, family.runs[self.id]).model_dump(mode="json")

    def events(self, after: int = 0, wait: bool = True) -> AsyncIterator[Event]:
        """Events with a `seq` above `after`, until the run ends; or without `wait`, those stored so far."""
        require_whole("events()", least=-1, after=after)
        return reading.EventStream(self._engine, self.id, max(after, 0), wait).follow()

    async def request(self, seq: int) -> Complete:
        """What the model was sent for the `llm_request` event with this `seq`."""
        return await reading.request(self._engine, self.id, seq)

    async def approve(self, call_id: str, *, by: Id | None = None) -> None:
        """Let a held call run. The first decision on a call wins; a different one raises `Conflict`."""
        await self._command(Approve(call_id=checked_id(call_id, "call_id"), by=optional_id(by, "by")))

    async def reject(self, call_id: str, reason: str = "", *, by: Id | None = None) -> None:
        """Refuse a held call. The model gets the reason, unchanged, as the call's result."""
        await self._command(
            Reject(
                call_id=checked_id(call_id, "call_id"),
                reason=as_text(plain(reason or "")),
                by=optional_id(by, "by"),
            )
        )

    async def resolve(self, call_id: str, result: Any, *, failed: bool = False, by: Id | None = None) -> None:
        """Give the result of an unknown or deferred call, or answer a held one without running it."""
        command = Resolve(
            call_id=checked_id(call_id, "call_id"), output=plain(result), failed=bool(failed), by=optional_id(by, "by")
        )
        try:
            await self._command(command)
        except NotFound:  # it may be an earlier run's call that holds this one up
            head = await self._engine.store(ReadHead(run_id=self.id))
            unknown = await self._engine.store(ReadUnknown(session_id=head.session_id))
            earlier = next((call.run_id for call in unknown if call.call_id == command.call_id), None)
            if earlier is None:
                raise
            await Run(self._engine, earlier)._command(command)

    async def cancel(self, *, by: Id | None = None) -> None:
        """End the run and its descendants. A tool with side effects that is cut short has an unknown outcome."""
        await self._command(Control(type="cancel", by=optional_id(by, "by")))

    async def pause(self, *, by: Id | None = None) -> None:
        """Start no new call, and pause once those under way have settled."""
        await self._command(Control(type="pause", by=optional_id(by, "by")))

    async def resume(
        self, *, max_tokens: int | None = None, max_cost: float | None = None, by: Id | None = None
    ) -> None:
        """Go on after a pause, with new limits if given. A failed run is retried."""
        require_caps("a run", max_tokens, max_cost)
        if (await self._engine.store(ReadHead(run_id=self.id))).status == "failed":
            await self.retry(by=by)
        await self._command(
            Resume(max_tokens=max_tokens and int(max_tokens), max_cost=max_cost, by=optional_id(by, "by"))
        )

    async def retry(self, *, by: Id | None = None) -> None:
        """Go on with a failed run from where it failed. Nothing that completed is done again."""
        await self._command(Control(type="retry", by=optional_id(by, "by")))

    async def _command(self, command: Command) -> None:
        engine = self._engine
        root_id = await self._rehearse(command)
        if root_id is None:
            return
        self._job = None
        with engine.feed.watch(root_id) as watcher:
            mail_id = await engine.store(Post(run_id=self.id, command=command))
            deadline = time.monotonic() + JOURNAL_WAIT
            while time.monotonic() < deadline:
                await engine.supervisor.attend(root_id)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.05):
                        await watcher.changed()
                if not 0 < (await engine.store(ReadHead(run_id=root_id))).mail <= mail_id:
                    break
        if isinstance(command, Approve | Reject | Resolve):
            await self._rehearse(command)  # raises if another decision came first

    async def _rehearse(self, command: Command) -> str | None:
        """Try a command after all the mail ahead of it. Gives the root's id unless it is already in effect."""
        family, mail = await reading.load(self._engine, self.id)
        now = time.time()
        for letter in mail:
            with contextlib.suppress(CallboardError):
                for record in decide.obey(family, family.runs[letter.run_id], letter.command, now):
                    fold.apply(family, record.run, record.step, record.fact, now)
        return family.root.id if decide.obey(family, family.runs[self.id], command, now) else None

    def _result(self, outcome: views.Outcome) -> Result[T]:
        return Result(outcome, self._engine.agents.get(outcome.started_with))

    def __repr__(self) -> str:
        return f"<Run {self.id}>"
