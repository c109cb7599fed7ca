"""Messages to the `store` role about named budgets, which many runs and processes spend from."""

from typing import Literal

from ..base import Frozen, Message


class Budget(Frozen):
    name: str
    max_tokens: int | None
    max_cost: float | None
    tokens: int
    cost: float
    """These two are what has been spent."""


class SetBudget(Message[None]):
    """Create a budget or change its limits, and wake the runs that ran out of it."""

    tag = "store.set_budget"

    name: str
    max_tokens: int | None = None
    max_cost: float | None = None


class ReadBudget(Message[Budget]):
    """Fails with `NotFound`."""

    tag = "store.read_budget"

    name: str


class Reserve(Message[Literal["granted", "contended", "exhausted", "unpriced"]]):
    """Set aside the most that a model call can use. `contended` means that it may fit once others settle."""

    tag = "store.reserve"

    name: str
    root_id: str
    key: str
    tokens: int
    cost: float | None


class Settle(Message[None]):
    """Replace a reservation with what was used. With no `key`, all of a family's count as spent in full."""

    tag = "store.settle"

    root_id: str
    key: str | None = None
    tokens: int = 0
    cost: float = 0
