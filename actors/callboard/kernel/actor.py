"""What an actor's author writes."""

import inspect
import typing
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from callboard_protocol.base import Message

if TYPE_CHECKING:
    from .system import System

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Any], Any]


def handles(method: F) -> F:
    """Mark a method as the handler of the message type that its parameter is annotated with.

    What it returns is the reply, and a `CallboardError` that it raises goes to the asker. Any other exception
    crashes the actor. A plain method must not block; it may return a coroutine or a future to reply later. A
    coroutine runs in a task of its own, beside the actor's other messages.
    """
    method.__dict__["handles_message"] = True
    return method


class Actor:
    """Private state behind a mailbox."""

    role: str
    """The name that messages are addressed to."""
    concurrency: int = 1_000_000
    """Messages in hand at once. The rest wait in the mailbox."""
    mailbox_size: int = 100_000
    essential: bool = True
    """Whether the system is given up once this actor is past its restart budget, or goes on restarting it."""

    system: "System"
    """Set before `start`."""

    async def start(self) -> None:
        """Set up. No message is delivered until this returns."""

    async def stop(self) -> None:
        """Clean up, after every handler has been cancelled."""

    async def restart(self) -> None:
        """Get back to a sound state after a crash."""
        await self.stop()
        await self.start()

    def handlers(self) -> dict[type[Message[Any]], Handler]:
        return {kind: getattr(self, name) for kind, name in _handler_names(type(self)).items()}

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Run background work. It is cancelled when the actor stops, and its failure crashes the actor."""
        self.system.cell_of(self).spawn(work)


def _handler_names(actor: type) -> dict[type[Message[Any]], str]:
    names = {}
    for base in reversed(actor.__mro__):
        for name, member in vars(base).items():
            if inspect.isfunction(member) and "handles_message" in member.__dict__:
                parameter = list(inspect.signature(member).parameters)[1]
                names[typing.get_type_hints(member)[parameter]] = name
    return names
