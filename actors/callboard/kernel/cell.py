"""One running actor: its mailbox and its work in hand.

An idle actor takes a message at once, on the sender's stack, which saves two turns of the event loop. The
mailbox holds messages only while the actor is inside a handler, at its concurrency limit or restarting. So
messages are taken in order, and a handler is never re-entered. For that, the kernel makes its tasks without
`create_task`: a host's eager task factory would start them on the spot.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

from callboard_protocol.errors import ActorDied, CallboardError, Invalid, Overloaded

from .actor import Actor, Handler
from .ask import Ask, Promise

STOP_GRACE = 1.0
CAUSED_CRASH = "actor_crashed"
"""The code of the error for the one message that brought an actor down, which must not be sent again."""


class Cell:
    def __init__(self, actor: Actor, on_crash: Callable[["Cell", BaseException], None]) -> None:
        self.actor = actor
        self.handlers: dict[Any, Handler] = {}
        self.mailbox: deque[tuple[Ask[Any], contextvars.Context]] = deque()
        self.in_hand: dict[Ask[Any], None] = {}
        """Asks whose work has not ended, even if they themselves have."""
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
        self._acknowledged = Ask.of(None)
        """Serves for every message that is handled at once and has no reply to give."""
        self._acknowledged.reply(None)

    def enqueue(self, ask: Ask[Any]) -> Ask[Any]:
        if self._stopped:
            ask.fail(ActorDied(f"the {self.actor.role} actor has stopped"))
        elif len(self.mailbox) >= self.actor.mailbox_size:
            ask.fail(Overloaded(f"the mailbox of the {self.actor.role} actor is full"))
        else:
            self.mailbox.append((ask, contextvars.copy_context()))
        return ask

    def handle(self, message: Any, ask: Ask[Any] | None = None) -> Ask[Any]:
        """Call the handler. A message has an `ask` already only if it has waited in the mailbox."""
        self.idle = False
        try:
            outcome = (self.handlers.get(type(message)) or self._refuse)(message)
        except (Exception, SystemExit) as error:
            self._failed(ask := ask or Ask.of(message), error)
        else:
            if ask is None and outcome is None:
                ask = self._acknowledged
            elif type(outcome) is CoroutineType:
                ask = ask or Ask.of(message, self._loop)
                ask.cell, ask.handler, self.in_hand[ask] = self, outcome, None
                ask.work = asyncio.Task(self._work(outcome, ask), loop=self._loop, name=self.actor.role)
            elif not isinstance(outcome, asyncio.Future):
                (ask := ask or Ask.of(message, self._loop)).reply(outcome)
            elif ask is None and isinstance(outcome, Promise) and outcome.cell is None and not outcome.done():
                ask = outcome
                ask.cell, ask.message, self.in_hand[ask] = self, message, None
            else:
                ask = ask or Ask.of(message, self._loop)
                ask.cell, ask.work, self.in_hand[ask] = self, outcome, None
                outcome.add_done_callback(partial(self._settle, ask), context=self._context)
        if self.mailbox:
            self._empty_mailbox()
        else:
            self.idle = len(self.in_hand) < self._room
        return ask

    def interrupt(self, ask: Ask[Any]) -> None:
        if ask.work is not None and ask.work.cancel() and ask.handler is not None:
            ask.work.add_done_callback(partial(self._settle, ask))
            ask.work.add_done_callback(lambda _, handler=ask.handler: handler.close())  # type: ignore[misc]

    def let_go(self, ask: Ask[Any]) -> None:
        self.in_hand.pop(ask, None)
        if not self.idle:  # this may be inside a handler
            self._loop.call_soon(self._empty_mailbox)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.Task(self._background_work(work), loop=self._loop, name=self.actor.role)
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
        for ask in in_hand:
            ask.give_up(ActorDied(f"the {self.actor.role} actor {reason}"))
        for task in background:
            task.cancel()
        if work := [*(ask.work for ask in in_hand if ask.work), *background]:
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
            ask.work.add_done_callback(partial(self._settle, ask))  # type: ignore[union-attr]
            if isinstance(error, SystemExit):  # it would take the host's event loop down
                raise RuntimeError("an actor called sys.exit") from error
            raise
        self.in_hand.pop(ask, None)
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

    def _settle(self, ask: Ask[Any], work: "asyncio.Future[Any]") -> None:
        error = None if work.cancelled() else work.exception()
        if ask not in self.in_hand:
            return
        del self.in_hand[ask]
        if work.cancelled():
            ask.fail(ActorDied(f"the {self.actor.role} actor's work on {ask.message.tag} was cancelled"))
        elif error is not None:
            self._failed(ask, error)
        else:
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
                context.run(self.handle, ask.message, ask)
        self._emptying = False
        self.idle = len(self.in_hand) < self._room
