"""Which runs this runtime holds: admitting new ones, claiming waiting ones, and letting go at the end.

Every family that the store counts as ours has a `Job` here. Where a failure leaves that in doubt, the next
poll compares the two and gives up whatever has no job.
"""

import asyncio
import contextlib
import contextvars
import logging
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from typing import Any

from callboard_protocol.base import trusted
from callboard_protocol.errors import (
    ActorDied,
    CallboardError,
    DeadlineExceeded,
    Overloaded,
    StaleOwner,
    StoreError,
)
from callboard_protocol.events import RunStart
from callboard_protocol.messages.executor import Abandon, Drive, Nudge, Parked
from callboard_protocol.messages.feed import Stalled
from callboard_protocol.messages.lifecycle import Drain
from callboard_protocol.messages.sharing import Changed
from callboard_protocol.messages.store import Claim, Create, Disown, Lease, Owned, Poll

from ..kernel import Actor, Ask, handles
from .job import Job

log = logging.getLogger("callboard")

POLL_INTERVAL = 0.05
CLAIM_BATCH = 100
MAX_CONTEXTS = 1_024
RELEASE_GRACE = 5.0
RETRY_DELAY = 1.0

_lease, _drive = trusted(Lease), trusted(Drive)


class Supervisor(Actor):
    role = "supervisor"

    def __init__(self, agents: Collection[str], max_runs: int, max_queued: int, worker: bool) -> None:
        self.jobs: dict[str, Job] = {}
        self.queue: OrderedDict[str, Job] = OrderedDict()
        self.active = 0
        self.worker = worker
        self._agents = tuple(agents)
        self._max_runs, self._max_queued = max_runs, max_queued
        self._arriving: dict[str, int] = {}
        """Runs that the store may be about to give us, with how many asks are out for each."""
        self._starting = 0
        self._on_parked = self._parked
        self._contexts: OrderedDict[str, contextvars.Context] = OrderedDict()
        self._in_doubt = False
        self._backlog = False
        self._closing = False

    async def start(self) -> None:
        self._blank = self.system.context
        self._poke = asyncio.Event()
        self._idle = asyncio.Event()
        self._in_doubt = bool(self.jobs)
        self.spawn(self._poll())

    @property
    def room(self) -> int:
        """How many more runs may wait."""
        return self._max_queued - len(self.queue)

    def require_room(self) -> None:
        if self.worker and self.active + len(self.queue) + self._starting >= self._max_runs + self._max_queued:
            raise Overloaded("the run queue is full (max_queued); try again later")

    async def admit(self, create: Create, first: RunStart | None = None) -> tuple[bool, Job | None]:
        """Store a run, and say whether it is new. It is driven even if the caller stops waiting.

        `first` is its one event, if it has no other.
        """
        if create.take:
            self.require_room()
        self._starting += 1
        self._expect(create.row.id, 1)
        admitted: Ask[tuple[bool, Job | None]] = Ask.of(create)
        self.system.ask("store", create).add_done_callback(partial(self._created, admitted, first))
        return await admitted

    async def attend(self, run_id: str, agent: str | None = None) -> None:
        """See that a family's mail is read: by its driver here, by its owner elsewhere, or else by us."""
        if run_id in self.jobs:
            self._nudge(run_id)
        elif not self._closing:
            self._expect(run_id, 1)
            claim = self.system.ask("store", Claim(run_id=run_id))
            claim.add_done_callback(partial(self._claimed_for_mail, run_id))
            await asyncio.shield(claim)

    def poke(self) -> None:
        self._poke.set()

    async def drain(self, grace: float) -> None:
        """Start nothing new, give calls under way `grace` seconds, and release every run."""
        self._closing = True
        self.system.broadcast(Drain())
        for patience in (grace, RELEASE_GRACE):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    while len(self.jobs) > len(self.queue) or self._arriving:
                        self._idle.clear()
                        await self._idle.wait()
            self.system.tell("executor", Abandon())
        with contextlib.suppress(CallboardError):  # failing that, they are adopted once our lock is gone
            await self.system.ask("store", Disown(run_ids=tuple(self.queue)), RELEASE_GRACE)

    def end_jobs(self) -> None:
        for job in list(self.jobs.values()):
            self._end(job)

    @handles
    def changed(self, message: Changed) -> None:
        self.poke()

    @handles
    def stalled(self, message: Stalled) -> None:
        if job := self.jobs.get(message.run_id):
            job.notify(StoreError(message.failure.message))

    def _created(self, admitted: "Ask[tuple[bool, Job | None]]", first: RunStart | None, ask: "Ask[str]") -> None:
        create: Create = ask.message
        self._starting -= 1
        self._expect(create.row.id, -1)
        if error := self._failure(ask):
            admitted.fail(error)
            return
        job = None
        # A done callback runs in the context of whoever added it, which is the caller of `start`.
        if ask.result() == "taken":
            lease = _lease(run_id=create.row.id, agent=create.row.agent, epoch=1)
            job = Job(lease, contextvars.copy_context(), self._on_parked)
            if create.new_session:
                job.start, job.started_at = first, create.row.created_at
            self._enqueue(job)
            if first and first.timeout and lease.run_id in self.queue:
                job.timer = asyncio.get_running_loop().call_later(first.timeout + 0.01, self._nudge, lease.run_id)
        elif ask.result() == "queued" and self.worker:
            self._keep_context(create.row.id, contextvars.copy_context())
            self.poke()
        admitted.reply((ask.result() != "exists", job))

    def _claimed_for_mail(self, run_id: str, claim: "Ask[tuple[Lease, ...]]") -> None:
        self._expect(run_id, -1)
        for lease in () if self._failure(claim) else claim.result():
            job = self.jobs[run_id] = self._job_for(lease)
            job.clerk = not (self.worker and lease.agent in self._agents and self.active < self._max_runs)
            self._launch(job)

    def _failure(self, ask: Ask[Any]) -> BaseException | None:
        error = ask.exception()
        self._in_doubt |= isinstance(error, ActorDied | DeadlineExceeded | StoreError)
        return error

    def _expect(self, run_id: str, change: int) -> None:
        if count := self._arriving.pop(run_id, 0) + change:
            self._arriving[run_id] = count
        elif self._closing:
            self._idle.set()

    def _job_for(self, lease: Lease) -> Job:
        return Job(lease, self._contexts.pop(lease.run_id, self._blank).copy(), self._on_parked)

    def _keep_context(self, run_id: str, context: contextvars.Context) -> None:
        if len(context):
            self._contexts[run_id] = context
            if len(self._contexts) > MAX_CONTEXTS:
                self._contexts.popitem(last=False)

    def _enqueue(self, job: Job, first: bool = False) -> None:
        run_id = job.lease.run_id
        self.jobs[run_id] = job
        if self.active < self._max_runs and not self._closing:
            self._launch(job)
        else:
            self.queue[run_id] = job
            self.queue.move_to_end(run_id, last=not first)

    def _launch(self, job: Job) -> None:
        self.active += not job.clerk
        if job.timer is not None:
            job.timer.cancel()
        drive = _drive(lease=job.lease, clerk=job.clerk, start=job.start, started_at=job.started_at, unread=job.unread)
        job.start = None
        # No deadline: a run may last for days, and every ask that it makes has its own.
        job.context.run(self.system.ask, "executor", drive, None).add_done_callback(job, context=job.context)

    def _parked(self, job: Job, ask: "Ask[Parked]") -> None:
        run_id, error = job.lease.run_id, ask.exception()
        self.active -= not job.clerk
        if error is None:
            job.outcome = ask.result().outcome
            if ask.result().claimable or self._backlog:
                self.poke()
        elif not isinstance(error, StaleOwner):
            log.error("Run %s lost its executor, and will be recovered: %s", run_id, error)
            delay = 0 if isinstance(error, ActorDied) else RETRY_DELAY
            disown = self.system.ask("store", Disown(run_ids=(run_id,), crashed=True, delay=delay))
            disown.add_done_callback(self._failure)
        if job.outcome is None or job.outcome.status == "failed":  # it may go on here
            self._keep_context(run_id, job.context)
        self._end(job)
        while self.queue and self.active < self._max_runs and not self._closing:
            self._launch(self.queue.popitem(last=False)[1])

    def _end(self, job: Job) -> None:
        if self.jobs.get(job.lease.run_id) is job:
            del self.jobs[job.lease.run_id]
        job.ended, job.context = True, self._blank
        if job.timer is not None:
            job.timer.cancel()
        job.notify()
        if self._closing:
            self._idle.set()

    def _nudge(self, run_id: str) -> None:
        if job := self.queue.pop(run_id, None):  # its mail must not wait for a free slot
            job.clerk = job.unread = True
            self._launch(job)
        else:
            self.system.tell("executor", Nudge(run_id=run_id))

    async def _poll(self) -> None:
        while not self._closing:
            try:
                await self._look_around()
            except CallboardError as error:
                self._in_doubt = True
                log.warning("Cannot poll the store: %s", error)
                await asyncio.sleep(RETRY_DELAY if isinstance(error, StoreError) else POLL_INTERVAL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._poke.wait()
            self._poke.clear()

    async def _look_around(self) -> None:
        ask = self.system.ask
        if self._in_doubt:
            self._in_doubt = False
            held = {*self.jobs, *self._arriving}
            owned = await ask("store", Owned())
            held |= {*self.jobs, *self._arriving}
            self._in_doubt |= bool(self._arriving)
            await ask("store", Disown(run_ids=tuple(set(owned) - held), crashed=True))
        if self.jobs:
            for run_id in (await ask("store", Poll())).mail:
                self._nudge(run_id)
        if self.worker and not self._closing and (limit := self._claim_limit()):
            self._expect("", 1)
            try:
                leases = await ask("store", Claim(agents=self._agents, limit=limit))
            finally:
                self._expect("", -1)
            self._backlog = len(leases) == limit
            for lease in leases:
                self._enqueue(self._job_for(lease), first=True)
            if self._backlog and self.active < self._max_runs:
                self.poke()

    def _claim_limit(self) -> int:
        if self.active < self._max_runs:
            return min(self._max_runs - self.active, CLAIM_BATCH)
        # Under a steady flood of starts no slot is ever free, and resumed runs must still get their turn.
        head = next(iter(self.queue.values()), None)
        return min(self._max_runs, 64) if head is not None and head.lease.epoch == 1 else 0
