"""Messages to an `observer`."""

from ..base import Message
from ..events import Event


class Observe(Message[None]):
    """The next events that this runtime has committed, in order. No more come until this is answered."""

    tag = "observer.observe"

    events: tuple[Event, ...]
