"""One family that this runtime holds, and the callers who wait for it to be let go."""

import asyncio
import contextvars
from collections.abc import Callable

from callboard_protocol.errors import CallboardError
from callboard_protocol.events import RunStart
from callboard_protocol.messages.executor import Parked
from callboard_protocol.messages.store import Lease
from callboard_protocol.views import Outcome

from ..kernel import Ask

SWEEP_EVERY = 64


class Job:
    __slots__ = (
        "_parked",
        "_waiters",
        "clerk",
        "context",
        "ended",
        "lease",
        "outcome",
        "start",
        "started_at",
        "timer",
        "unread",
    )

    def __init__(
        self, lease: Lease, context: contextvars.Context, parked: "Callable[[Job, Ask[Parked]], None]"
    ) -> None:
        self.lease = lease
        self.context = context
        self._parked = parked
        self.start: RunStart | None = None
        self.started_at = 0.0
        self.clerk = False
        self.unread = False
        self.ended = False
        self.timer: asyncio.TimerHandle | None = None
        """For the run's deadline, while it waits in the queue."""
        self.outcome: Outcome | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def __call__(self, drive: "Ask[Parked]") -> None:
        """A job is its drive's callback, which saves making one for each."""
        self._parked(self, drive)

    def wait(self) -> "asyncio.Future[None]":
        """Until this runtime lets go of the run."""
        waiter = asyncio.get_running_loop().create_future()
        if self.ended:
            waiter.set_result(None)
        else:
            if len(self._waiters) % SWEEP_EVERY == SWEEP_EVERY - 1:  # some callers give up and come back for ever
                self._waiters = [other for other in self._waiters if not other.done()]
            self._waiters.append(waiter)
        return waiter

    def notify(self, error: CallboardError | None = None) -> None:
        for waiter in self._waiters:
            if waiter.done():
                continue
            if error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(error)
        self._waiters.clear()
