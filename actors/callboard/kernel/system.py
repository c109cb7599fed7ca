"""A set of supervised actors, addressed by role."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from callboard_protocol.base import Message
from callboard_protocol.errors import ActorDied, Invalid

from .actor import Actor
from .ask import Ask, Clock
from .cell import CAUSED_CRASH, Cell
from .permits import Permits

R = TypeVar("R")
log = logging.getLogger("callboard")

DEFAULT_TIMEOUT = 90.0
MAX_ASKS = 3
MAX_RESTARTS = 10
RESTART_WINDOW = 60.0
FIRST_BACKOFF = 0.01
MAX_BACKOFF = 2.0


class System:
    """Starts actors in order, restarts one that crashes, and stops them in the opposite order.

    An actor that crashes more than `MAX_RESTARTS` times within `RESTART_WINDOW` seconds is given up, and
    `on_failure` hears why.
    """

    def __init__(self, on_failure: Callable[[ActorDied], None]) -> None:
        self.cells: dict[str, Cell] = {}
        self.pools: dict[str, Permits] = {}
        self._on_failure = on_failure
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        """The context variables of whoever opened the system, for work that belongs to no caller."""
        self._clocks: dict[float, Clock] = {}
        self._crashes: dict[Cell, deque[float]] = {}
        self._restarts: set[asyncio.Task[None]] = set()

    async def start(self, actor: Actor, address: str | None = None) -> None:
        """Start an actor at `address`, which defaults to its role, and return once it is ready."""
        address = address or actor.role
        if address in self.cells:
            raise Invalid(f"two actors have the role {address!r}")
        actor.system = self
        cell = self.cells[address] = Cell(actor, self._crashed)
        try:
            await actor.start()
        except BaseException:
            await self.cells.pop(address).halt("failed to start")
            raise
        cell.open()

    async def stop(self) -> None:
        for restart in self._restarts:
            restart.cancel()
        await asyncio.gather(*self._restarts, return_exceptions=True)
        for cell in reversed(self.cells.values()):
            try:
                await cell.stop()
            except Exception:
                log.exception("The %s actor failed to stop", cell.actor.role)
        for clock in self._clocks.values():
            clock.stop()

    def ask(self, role: str, message: Message[R], timeout: float | None = DEFAULT_TIMEOUT) -> Ask[R]:
        """Send a message. Pass `timeout=None` only if you keep a clock of your own."""
        cell = self.cells[role]
        ask: Ask[R] = cell.handle(message) if cell.idle else cell.enqueue(Ask.of(message))
        if not ask.done() and timeout is not None:
            (self._clocks.get(timeout) or self._clocks.setdefault(timeout, Clock(timeout))).watch(ask)
        return ask

    def insist(self, role: str, message: Message[R], timeout: float = DEFAULT_TIMEOUT) -> Awaitable[R]:
        """Ask something that is safe to repeat. If another message crashes the actor, ask its successor."""
        ask = self.ask(role, message, timeout)
        return ask if ask.done() else self.insist_on(role, ask, timeout)

    async def insist_on(self, role: str, ask: Ask[R], timeout: float) -> R:
        """The same, for an ask that has been made once."""
        for _ in range(MAX_ASKS - 1):
            try:
                return await ask
            except ActorDied as error:
                if error.code == CAUSED_CRASH:
                    raise
            ask = self.ask(role, ask.message, timeout)
        return await ask

    def tell(self, role: str, message: Message[Any]) -> None:
        """Send a message whose reply, or loss, does not matter."""
        self.ask(role, message)

    def broadcast(self, message: Message[Any]) -> None:
        """Tell every actor that handles it, askers before those they ask."""
        for role, cell in reversed(self.cells.items()):
            if type(message) in cell.handlers:
                self.tell(role, message)

    def permits(self, name: str, size: int) -> Permits:
        """The pool of that name, which outlives any actor's restart. Its first user sets its size."""
        if name not in self.pools:
            self.pools[name] = Permits(size)
        return self.pools[name]

    def cell_of(self, actor: Actor) -> Cell:
        return next(cell for cell in self.cells.values() if cell.actor is actor)

    def _crashed(self, cell: Cell, error: BaseException) -> None:
        # A fresh context, so that the new actor inherits nothing from the run that happened to crash it.
        restart = asyncio.Task(self._restart(cell, error), loop=self.loop, context=self.context.copy())
        self._restarts.add(restart)
        restart.add_done_callback(self._restarts.discard)

    async def _restart(self, cell: Cell, error: BaseException) -> None:
        role = cell.actor.role
        crashes = self._crashes.setdefault(cell, deque())
        while True:
            log.error("The %s actor crashed", role, exc_info=error)
            await cell.halt("crashed")
            crashes.append(self.loop.time())
            while crashes[0] < crashes[-1] - RESTART_WINDOW:
                crashes.popleft()
            if len(crashes) > MAX_RESTARTS and cell.actor.essential:
                failure = ActorDied(f"the {role} actor keeps crashing, last with {type(error).__name__}")
                failure.__cause__ = error
                cell.turn_away()
                self._on_failure(failure)
                return
            await asyncio.sleep(min(FIRST_BACKOFF * 2 ** min(len(crashes) - 1, MAX_RESTARTS), MAX_BACKOFF))
            try:
                await cell.actor.restart()
            except Exception as again:
                error = again
            else:
                cell.open()
                return
