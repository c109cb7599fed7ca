"""A Supervisor that takes its runs from Temporal.

The store's due runs are the outbox. A start only stores the run; every worker looks for due runs and tells
Temporal of them. A run stays due, a little later each time, until a worker has claimed it, so a crash at any
point, Temporal's included, only delays it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection
from datetime import timedelta

from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import Worker

from callboard_protocol.errors import CallboardError, NotFound
from callboard_protocol.events import RunStart
from callboard_protocol.messages.sharing import Postpone, Seize, TakeDue
from callboard_protocol.messages.store import Create

from ..supervisor.actor import POLL_INTERVAL, RELEASE_GRACE, RETRY_DELAY, Supervisor
from ..supervisor.job import Job
from .settings import Temporal
from .workflow import ACTIVITY, RunWorkflow

log = logging.getLogger("callboard")

DISPATCH_BATCH = 50
DISPATCH_TIME = 5.0
"""How long a worker has to tell Temporal of a run, before another worker does."""
REMINDER = 300.0
"""When Temporal is told again of a run that still waits, in case it has lost it."""


class FleetSupervisor(Supervisor):
    def __init__(
        self, temporal: Temporal, agents: Collection[str], max_runs: int, max_queued: int, worker: bool
    ) -> None:
        # The base is no worker: it claims a run only to journal its mail.
        super().__init__(agents, max_runs, max_queued, worker=False)
        self._temporal = temporal
        self._serves = worker
        self._polling: Worker | None = None

    async def start(self) -> None:
        self._due = asyncio.Event()
        await super().start()
        if self._serves:
            client = await self._connect()
            self._polling = Worker(
                client,
                task_queue=self._temporal.task_queue,
                workflows=[RunWorkflow],
                activities=[self._drive],
                max_concurrent_activities=self._max_runs,
                # A cached workflow's next task waits for the worker that cached it, which may be dead.
                max_cached_workflows=0,
                max_heartbeat_throttle_interval=timedelta(seconds=self._temporal.heartbeat_timeout / 4),
                graceful_shutdown_timeout=timedelta(days=1),
            )
            self.spawn(self._polling.run())
            self.spawn(self._dispatch(client))

    async def admit(self, create: Create, first: RunStart | None = None) -> tuple[bool, Job | None]:
        admitted = await super().admit(create, first)
        self.poke()
        return admitted

    def poke(self) -> None:
        super().poke()
        self._due.set()

    async def drain(self, grace: float) -> None:
        stopped = asyncio.ensure_future(self._polling.shutdown() if self._polling else asyncio.sleep(0))
        try:
            await super().drain(grace)
            self.end_jobs()
            await asyncio.wait([stopped], timeout=RELEASE_GRACE)
        finally:
            stopped.cancel()

    async def _connect(self) -> Client:
        given = self._temporal
        tls = bool(given.api_key) if given.tls is None else given.tls
        try:
            client = await Client.connect(given.address, namespace=given.namespace, api_key=given.api_key, tls=tls)
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=given.namespace))
        except RPCError as error:
            message = f"Temporal refused the namespace {given.namespace!r} ({error.status.name})"
            raise CallboardError(message, code="temporal_refused") from None
        except RuntimeError:
            message = f"cannot reach Temporal at {given.address}; check the address, and that it is running"
            raise CallboardError(message, code="temporal_unreachable") from None
        return client

    async def _dispatch(self, client: Client) -> None:
        while not self._closing:
            self._due.clear()
            until = time.time() + DISPATCH_TIME
            try:
                due = await self.system.ask("store", TakeDue(agents=self._agents, limit=DISPATCH_BATCH, until=until))
                if due:
                    await asyncio.gather(*(self._tell_temporal(client, run_id) for run_id in due))
                    await self.system.ask("store", Postpone(run_ids=due, due=until, until=until + REMINDER))
                    continue
            except (CallboardError, RPCError) as error:
                log.warning("Cannot hand runs to Temporal, and will try again: %s", error)
                await asyncio.sleep(RETRY_DELAY)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._due.wait()

    async def _tell_temporal(self, client: Client, run_id: str) -> None:
        await client.start_workflow(
            RunWorkflow.run,
            args=[run_id, self._temporal.heartbeat_timeout],
            id=f"{self._temporal.task_queue}/{run_id}",
            task_queue=self._temporal.task_queue,
            start_signal="due",
            rpc_timeout=timedelta(seconds=DISPATCH_TIME),
        )

    @activity.defn(name=ACTIVITY)
    async def _drive(self, run_id: str) -> None:
        """Lasts while this worker holds the run. Cancelling it stops nothing: only a new owner's claim does."""
        held = asyncio.ensure_future(self._hold(run_id, force=activity.info().attempt > 1))
        try:
            while not (await asyncio.wait([held], timeout=self._temporal.heartbeat_timeout / 4))[0]:
                activity.heartbeat()
            refusal = held.result()
        except asyncio.CancelledError:
            refusal = "cancelled"
        if refusal:
            raise ApplicationError(refusal, category=ApplicationErrorCategory.BENIGN)

    async def _hold(self, run_id: str, force: bool) -> str | None:
        """A later attempt means that the last worker fell silent, though its lock may live on if it is frozen.

        Gives a code, which is all that Temporal is told, if there must be another attempt.
        """
        if job := self.jobs.get(run_id):
            await _ended(job)
            if force:  # by now this attempt may be as stale as the one before it
                return "held_here"
        if self._closing:
            return "closed"
        self._expect(run_id, 1)
        try:
            lease = await self.system.ask("store", Seize(run_id=run_id, agents=self._agents, force=force))
        except CallboardError as error:
            self._in_doubt |= not isinstance(error, NotFound)
            log.warning("Run %s is left to another worker: %s", run_id, error)
            return error.code
        finally:
            self._expect(run_id, -1)
        if lease is not None:
            self._enqueue(job := self._job_for(lease))
            await _ended(job)
        return None


async def _ended(job: Job) -> None:
    while not job.ended:
        with contextlib.suppress(CallboardError):  # its driver waits for the store, and so must we
            await job.wait()
