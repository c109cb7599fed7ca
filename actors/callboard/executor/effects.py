"""A driver's work in flight: at most one coroutine for each call, step or run.

The driver steps these coroutines itself instead of giving each a task. So they all run inside its one task, in
a known order, and whatever they record before they first wait shares the next commit. The price is that an
effect may await only futures: anything that needs a task of its own goes through `in_task`.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class Effect:
    __slots__ = "awaiting", "begun", "coroutine", "owner", "subject"

    def __init__(self, owner: "Effects", subject: Any, coroutine: Coroutine[Any, Any, None]) -> None:
        self.owner = owner
        self.subject = subject
        self.coroutine = coroutine
        self.awaiting: asyncio.Future[Any] | None = None
        self.begun = False
        """Whether it has journalled its start, after which a pause lets it finish."""

    def __call__(self, _: object) -> None:
        self.owner.ready.append(self)
        self.owner.wake()


class _Stored:
    def __await__(self) -> Generator[None, None, None]:
        yield


STORED = _Stored()
"""Await this to go on only once everything recorded so far is durable."""


class Effects:
    __slots__ = "_waker", "after_commit", "ready", "running"

    def __init__(self) -> None:
        self.running: dict[Any, Effect] = {}
        self.ready: list[Effect] = []
        self.after_commit: list[Effect] = []
        self._waker: asyncio.Future[None] | None = None

    def start(self, subject: Any, coroutine: Coroutine[Any, Any, None]) -> bool:
        """Run it until it first waits. True if it has already finished."""
        return self._step(Effect(self, subject, coroutine))

    def resume(self, finished: Callable[[Any], None]) -> None:
        ready, self.ready = self.ready, []
        for effect in ready:
            if self.running.get(effect.subject) is effect:
                del self.running[effect.subject]
                if self._step(effect):
                    finished(effect.subject)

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

    def wait(self) -> asyncio.Future[None]:
        self._waker = asyncio.get_running_loop().create_future()
        return self._waker

    def wake(self) -> None:
        if self._waker is not None and not self._waker.done():
            self._waker.set_result(None)

    def _step(self, effect: Effect) -> bool:
        try:
            effect.awaiting = awaited = effect.coroutine.send(None)
        except StopIteration:
            return True
        self.running[effect.subject] = effect
        if awaited is None:
            effect.begun = True
            self.after_commit.append(effect)
        else:
            awaited.add_done_callback(effect)
        return False


def in_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    return asyncio.ensure_future(coroutine)
