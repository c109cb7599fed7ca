"""What takes a plug-in's place in the cast, wherever the plug-in itself runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from callboard_protocol import roles
from callboard_protocol.base import Message
from callboard_protocol.errors import Invalid
from callboard_protocol.messages.tools import CheckCall, Verdict
from callboard_protocol.wire import Kind

from ..kernel import Actor
from ..kernel.actor import Handler
from ..spec.model import Model
from .work import Work, follow


class StandIn(Actor):
    """Holds a plug-in to its role, and answers the messages that the plug-in may leave out."""

    def __init__(self, name: str, role: str, wraps: bool) -> None:
        known = roles.REPLACEABLE if wraps else roles.REPLACEABLE + roles.ADDED
        if role not in known:
            raise Invalid(f"the role of plug-in {name} must be one of {', '.join(known)}, not {role!r}")
        self.name = f"the {role} plug-in {name}"
        self.role, self.wraps = role, wraps
        self.essential = role in roles.REPLACEABLE
        self.inner: str | None = None
        """The address of the actor that it wraps."""
        self.peers: tuple[str, ...] = ()
        """Every address in the cast."""
        self.models: Sequence[Sequence[Model]] = ()
        """Each agent's model and its fallbacks."""
        self._handlers: dict[Kind, Handler] = {}

    def handlers(self) -> dict[Kind, Handler]:
        return self._handlers

    def adopt(self, own: Mapping[Kind, Handler]) -> None:
        """Take the plug-in's handlers, or refuse it."""
        missing = [kind for kind in roles.messages_of(self.role) if kind not in own]
        if missing and not self.wraps:
            names = ", ".join(f"{kind.tag} ({kind.__name__})" for kind in missing)
            raise Invalid(f"{self.name} does not handle {names}", code="incomplete_plugin")
        self._handlers = {**dict.fromkeys(missing, self._pass_on), **own}
        if self.role == "toolset":
            self._handlers.setdefault(CheckCall, lambda _: Verdict())

    def _pass_on(self, message: Message[Any]) -> Work:
        assert self.inner is not None
        return follow(self.system.ask(self.inner, message, None))  # the first asker's deadline cancels it
