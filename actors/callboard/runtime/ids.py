"""Ids as callers have them."""

import uuid

from ..spec.checks import checked_name

Id = str | int | uuid.UUID


def checked_id(value: Id, what: str) -> str:
    return checked_name(str(value) if isinstance(value, int | uuid.UUID) else value, what)


def optional_id(value: Id | None, what: str) -> str | None:
    return None if value is None else checked_id(value, what)
