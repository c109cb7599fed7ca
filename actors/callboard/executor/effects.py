"""A driver's work in flight: at most one coroutine for each call, step or run.

The driver steps these coroutines itself instead of giving each a task. So they run one at a time, in a
known order, and whatever they record before they first wait shares the next commit. The price is that an
effect may await only futures: anything that needs a task of its own goes through `in_task`.
"""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol, TypeVar

from callboard_protocol.decide import Do
from callboard_protocol.errors import CallboardError

T = TypeVar("T")
Work = Coroutine[Any, Any, "Work | None"]
"""An effect may end by returning the rest of its work, so that its own frame is not kept through a long wait."""


class Effect:
    """A `Do` that is under way."""

    __slots__ = "awaiting", "begun", "coroutine", "owner", "run", "step", "subject", "what"

    def __init__(self, owner: "Effects", subject: Any, action: Do, coroutine: Work) -> None:
        self.owner = owner
        self.subject = subject
        self.what, self.run, self.step = action.what, action.run, action.step
        self.coroutine = coroutine
        self.awaiting: asyncio.Future[Any] | None = None
        self.begun = False
        """Whether it has journalled its start, after which a pause lets it finish."""

    def __call__(self, _: object) -> None:
        self.owner.woken(self)


class _Stored:
    def __await__(self) -> Any:
        return iter((None,))


STORED: Awaitable[None] = _Stored()
"""Await this to go on only once everything recorded so far is durable."""


class Owner(Protocol):
    context: contextvars.Context

    def wake(self) -> None: ...

    def ended(self, effect: Effect, error: CallboardError | None) -> None: ...


class Effects:
    __slots__ = "_driver", "after_commit", "ready", "running"

    def __init__(self, driver: Owner) -> None:
        self.running: dict[Any, Effect] = {}
        self.ready: list[Effect] = []
        self.after_commit: list[Effect] = []
        self._driver = driver

    def step(self, effect: Effect) -> None:
        """Run it until it next waits. While it runs it is not in `running`, so it cannot cancel itself."""
        try:
            effect.awaiting = awaited = effect.coroutine.send(None)
        except StopIteration as finished:
            if finished.value is None:
                self._driver.ended(effect, None)
            else:
                effect.coroutine = finished.value
                self.step(effect)
        except CallboardError as error:
            self._driver.ended(effect, error)
        else:
            self.running[effect.subject] = effect
            if awaited is None:
                effect.begun = True
                self.after_commit.append(effect)
            else:
                awaited.add_done_callback(effect, context=self._driver.context)

    def committed(self) -> None:
        """Everything recorded so far is durable."""
        self.ready += self.after_commit
        self.after_commit.clear()

    def resume(self) -> None:
        if not self.ready:
            return
        ready, self.ready = self.ready, []
        for effect in ready:
            if self.running.get(effect.subject) is effect:
                self.step(self.running.pop(effect.subject))

    def cancel(self, subject: Any) -> None:
        if effect := self.running.pop(subject, None):
            if effect.awaiting is not None:
                effect.awaiting.cancel()
            with contextlib.suppress(asyncio.CancelledError, StopIteration):
                effect.coroutine.throw(asyncio.CancelledError())

    def cancel_all(self, spare_begun: bool = False) -> None:
        for subject, effect in list(self.running.items()):
            if not (spare_begun and effect.begun):
                self.cancel(subject)

    def close(self) -> None:
        self.cancel_all()
        self.ready.clear()
        self.after_commit.clear()
        del self._driver  # so that a finished run is freed without the cycle collector

    def woken(self, effect: Effect) -> None:
        if self.running.get(effect.subject) is effect:
            self.ready.append(effect)
            self._driver.wake()


class Alarm:
    """Wakes the driver at a time of day, and again and again until it is cancelled."""

    def __init__(self, driver: Owner, at: float) -> None:
        self.at = at
        self._driver = driver
        self._wind()

    def cancel(self) -> None:
        self._timer.cancel()

    def _wind(self) -> None:
        # The loop's clock and the wall clock drift apart, so look again at least every minute.
        delay = min(max(self.at - time.time(), 0.01), 60)
        self._timer = asyncio.get_running_loop().call_later(delay, self._ring)

    def _ring(self) -> None:
        self._driver.wake()
        self._wind()


def in_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.ensure_future(coroutine)
