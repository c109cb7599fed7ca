"""One running actor: its mailbox and its work in hand.

An idle actor takes a message at once, on the sender's stack, which saves two turns of the event loop. The
mailbox holds messages only while the actor is inside a handler, at its concurrency limit or restarting. So
messages are taken in order, and a handler is never re-entered.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from callboard_protocol.errors import ActorDied, CallboardError, Invalid, Overloaded

from .actor import Actor, Handler
from .ask import Ask

STOP_GRACE = 1.0
CAUSED_CRASH = "actor_crashed"
"""The code of the error for the one message that brought an actor down, which must not be sent again."""


class Cell:
    def __init__(self, actor: Actor, on_crash: Callable[["Cell", BaseException], None]) -> None:
        self.actor = actor
        self.handlers: dict[Any, Handler] = {}
        self.mailbox: deque[tuple[Ask[Any], contextvars.Context]] = deque()
        self.in_hand: dict[asyncio.Future[Any], Ask[Any]] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._concurrency = actor.concurrency
        self._up = False
        self._handling = False
        self._stopped = False

    def deliver(self, ask: Ask[Any]) -> None:
        if self._up and not self._handling and not self.mailbox and len(self.in_hand) < self._concurrency:
            self._handle(ask)
            if self.mailbox:
                self._empty_mailbox()
        elif self._stopped:
            ask.fail(ActorDied(f"the {self.actor.role} actor has stopped"))
        elif len(self.mailbox) >= self.actor.mailbox_size:
            ask.fail(Overloaded(f"the mailbox of the {self.actor.role} actor is full"))
        else:
            self.mailbox.append((ask, contextvars.copy_context()))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(_contained(work))
        self._background.add(task)
        task.add_done_callback(self._background_done)
        task.add_done_callback(lambda _: work.close())  # it may have been cancelled before it began

    def open(self) -> None:
        self.handlers = self.actor.handlers()
        self._up = True
        self._empty_mailbox()

    def crash(self, error: BaseException) -> None:
        if self._up:
            self._up = False
            self._on_crash(self, error)

    async def halt(self, reason: str) -> None:
        """Fail the asks in hand and cancel all work. Work that ignores cancellation is left behind."""
        self._up = False
        in_hand, self.in_hand = self.in_hand, {}
        background, self._background = self._background, set()
        for ask in in_hand.values():
            ask.fail(ActorDied(f"the {self.actor.role} actor {reason}"))
        if work := [*in_hand, *background]:
            for item in work:
                item.cancel()
            await asyncio.wait(work, timeout=STOP_GRACE)

    async def stop(self) -> None:
        self._stopped = True
        while self.mailbox:
            self.mailbox.popleft()[0].fail(ActorDied(f"the {self.actor.role} actor has stopped"))
        await self.halt("has stopped")
        await self.actor.stop()

    def _handle(self, ask: Ask[Any]) -> None:
        handler = self.handlers.get(type(ask.message))
        if handler is None:
            ask.fail(Invalid(f"the {self.actor.role} actor does not handle {ask.message.tag}"))
            return
        self._handling = True
        try:
            outcome = handler(ask.message)
        except (Exception, SystemExit) as error:
            self._failed(ask, error)
            return
        finally:
            self._handling = False
        if type(outcome) is CoroutineType:
            ask.coroutine = outcome
            outcome = self._loop.create_task(_contained(outcome))
        elif not asyncio.isfuture(outcome):
            ask.reply(outcome)
            return
        ask.work = outcome
        self.in_hand[outcome] = ask
        outcome.add_done_callback(self._work_done)

    def _work_done(self, work: "asyncio.Future[Any]") -> None:
        ask = self.in_hand.pop(work, None)
        error = None if work.cancelled() else work.exception()
        if ask is None:
            return
        if work.cancelled():
            if ask.coroutine is not None:
                ask.coroutine.close()  # it may have been cancelled before it began
            ask.fail(ActorDied(f"the {self.actor.role} actor's work on {ask.message.tag} was cancelled"))
        elif error is not None:
            self._failed(ask, error)
        else:
            ask.reply(work.result())
        if self.mailbox:
            self._empty_mailbox()

    def _background_done(self, task: "asyncio.Task[Any]") -> None:
        error = None if task.cancelled() else task.exception()
        if task in self._background:
            self._background.remove(task)
            if error is not None:
                self.crash(error)

    def _failed(self, ask: Ask[Any], error: BaseException) -> None:
        if isinstance(error, CallboardError):
            ask.fail(error)
        else:
            ask.fail(ActorDied(f"the {self.actor.role} actor crashed with {type(error).__name__}", code=CAUSED_CRASH))
            self.crash(error)

    def _empty_mailbox(self) -> None:
        while self.mailbox and self._up and not self._handling and len(self.in_hand) < self._concurrency:
            ask, context = self.mailbox.popleft()
            if not ask.done():
                context.run(self._handle, ask)


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:  # it would take the host's event loop down
        raise RuntimeError("an actor called sys.exit") from error
