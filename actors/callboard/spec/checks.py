"""Refusing a name or a number that a caller got wrong."""

import math
from typing import Any

from callboard_protocol.codec import clean
from callboard_protocol.errors import Invalid

LARGEST_WHOLE = 2**53 - 1
"""Every store and every JSON reader holds it exactly."""


def checked_name(value: Any, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 256 or "\0" in value or clean(value) != value:
        raise Invalid(f"{what} must be text of 1 to 256 characters, not {value!r:.60}")
    return value


def require_positive(owner: str, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, int | float) and 0 < number < math.inf):
            raise Invalid(f"{name} of {owner} must be a finite number above 0, not {number!r}")


def require_whole(owner: str, *, least: int = 1, optional: bool = False, **numbers: float | None) -> None:
    for name, number in numbers.items():
        whole = isinstance(number, int | float) and least <= number <= LARGEST_WHOLE and number % 1 == 0
        if not whole and not (optional and number is None):
            raise Invalid(f"{name} of {owner} must be a whole number from {least} to 2**53 - 1, not {number!r}")


def require_caps(owner: str, max_tokens: int | None, max_cost: float | None) -> None:
    require_whole(owner, optional=True, max_tokens=max_tokens)
    require_positive(owner, max_cost=max_cost)
