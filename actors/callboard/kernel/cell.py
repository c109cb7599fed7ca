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
        self.in_hand: dict[asyncio.Future[Any] | None, Ask[Any]] = {}
        self.idle = False
        """Whether it can take a message now."""
        self._background: set[asyncio.Task[Any]] = set()
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._room = 0
        """How many messages it may have in hand: none while it is down."""
        self._emptying = False
        self._stopped = False

    def enqueue(self, ask: Ask[Any]) -> None:
        if self._stopped:
            ask.fail(ActorDied(f"the {self.actor.role} actor has stopped"))
        elif len(self.mailbox) >= self.actor.mailbox_size:
            ask.fail(Overloaded(f"the mailbox of the {self.actor.role} actor is full"))
        else:
            self.mailbox.append((ask, contextvars.copy_context()))

    def handle(self, ask: Ask[Any]) -> None:
        self.idle = False
        try:
            outcome = self.handlers.get(type(ask.message), self._refuse)(ask.message)
        except (Exception, SystemExit) as error:
            self._failed(ask, error)
        else:
            if type(outcome) is CoroutineType:
                ask.cell, ask.handler = self, outcome
                ask.work = self._loop.create_task(self._work(outcome, ask))
                self.in_hand[ask.work] = ask
            elif isinstance(outcome, asyncio.Future):
                ask.cell, ask.work = self, outcome
                self.in_hand[outcome] = ask
                outcome.add_done_callback(self._settle, context=self._context)
            else:
                ask.reply(outcome)
        if self.mailbox:
            self._empty_mailbox()
        else:
            self.idle = len(self.in_hand) < self._room

    def interrupt(self, ask: Ask[Any]) -> None:
        if ask.work is not None and ask.work.cancel() and ask.handler is not None:
            ask.work.add_done_callback(self._settle)
            ask.work.add_done_callback(lambda _, handler=ask.handler: handler.close())  # type: ignore[misc]

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = self._loop.create_task(self._background_work(work))
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda _: work.close())  # it may have been cancelled before it began

    def open(self) -> None:
        self.handlers = self.actor.handlers()
        self._room = self.actor.concurrency
        self._empty_mailbox()

    def crash(self, error: BaseException) -> None:
        if self._room:
            self._room, self.idle = 0, False
            self._on_crash(self, error)

    async def halt(self, reason: str) -> None:
        """Fail the asks in hand and cancel all work. Work that ignores cancellation is left behind."""
        self._room, self.idle = 0, False
        in_hand, self.in_hand = self.in_hand, {}
        background, self._background = self._background, set()
        for ask in in_hand.values():
            ask.fail(ActorDied(f"the {self.actor.role} actor {reason}"))
            self.interrupt(ask)
        for task in background:
            task.cancel()
        if work := [*filter(None, in_hand), *background]:
            await asyncio.wait(work, timeout=STOP_GRACE)

    def turn_away(self) -> None:
        """Fail what is in the mailbox, and whatever comes later."""
        self._stopped = True
        while self.mailbox:
            self.enqueue(self.mailbox.popleft()[0])

    async def stop(self) -> None:
        self.turn_away()
        await self.halt("has stopped")
        await self.actor.stop()

    async def _work(self, handler: Coroutine[Any, Any, Any], ask: Ask[Any]) -> Any:
        """Replying from inside the task, not from a callback on it, saves a turn of the event loop."""
        try:
            reply = await handler
        except BaseException as error:
            ask.work.add_done_callback(self._settle)  # type: ignore[union-attr]
            if isinstance(error, SystemExit):  # it would take the host's event loop down
                raise RuntimeError("an actor called sys.exit") from error
            raise
        self.in_hand.pop(ask.work, None)
        ask.reply(reply)
        if not self.idle:
            self._empty_mailbox()
        return reply

    async def _background_work(self, work: Coroutine[Any, Any, Any]) -> None:
        try:
            await work
        except (Exception, SystemExit) as error:
            if asyncio.current_task() in self._background:
                self.crash(error)

    def _settle(self, work: "asyncio.Future[Any]") -> None:
        ask = self.in_hand.pop(work, None)
        if work.cancelled():
            if ask is not None:
                ask.fail(ActorDied(f"the {self.actor.role} actor's work on {ask.message.tag} was cancelled"))
        elif (error := work.exception()) is not None:
            if ask is not None:
                self._failed(ask, error)
        elif ask is not None:
            ask.reply(work.result())
        if not self.idle:
            self._empty_mailbox()

    def _refuse(self, message: Any) -> None:
        raise Invalid(f"the {self.actor.role} actor does not handle {message.tag}")

    def _failed(self, ask: Ask[Any], error: BaseException) -> None:
        if isinstance(error, CallboardError):
            ask.fail(error)
        else:
            ask.fail(ActorDied(f"the {self.actor.role} actor crashed with {type(error).__name__}", code=CAUSED_CRASH))
            self.crash(error)

    def _empty_mailbox(self) -> None:
        if self._emptying:
            return
        self._emptying = True
        while self.mailbox and len(self.in_hand) < self._room:
            ask, context = self.mailbox.popleft()
            if not ask.done():
                context.run(self.handle, ask)
        self._emptying = False
        self.idle = len(self.in_hand) < self._room
