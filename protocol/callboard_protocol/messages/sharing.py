"""Messages for a store that several machines share."""

from ..base import Message
from .store import Lease


class Changed(Message[None]):
    """Told by the store to every actor that handles it: another runtime has committed, so a poll is worthwhile."""

    tag = "changed"


class TakeDue(Message[tuple[str, ...]]):
    """Name some unowned families that are due, and put them off until `until`, so that no one else names them."""

    tag = "store.take_due"

    agents: tuple[str, ...]
    limit: int
    until: float


class Postpone(Message[None]):
    """Put off those of these families that are still due at exactly `due`."""

    tag = "store.postpone"

    run_ids: tuple[str, ...]
    due: float
    until: float


class Seize(Message[Lease | None]):
    """Claim a family if it waits to be claimed, and with `force` also if it has an owner, living or not.

    Fails with `NotFound` if there is no such run that a runtime with these agents can drive.
    """

    tag = "store.seize"

    run_id: str
    agents: tuple[str, ...]
    force: bool = False
