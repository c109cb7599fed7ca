"""Messages that the Supervisor tells every actor that handles them."""

from ..base import Message


class Drain(Message[None]):
    """The runtime is closing: let calls under way finish, and fail the rest with `Closed`."""

    tag = "drain"
