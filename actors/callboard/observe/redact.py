"""Taking secrets and personal data out of whatever is exported or shown."""

from collections.abc import Callable
from typing import Any

Redact = Callable[[str], str]


def redacted(value: Any, redact: Redact | None) -> Any:
    """A JSON value with `redact` applied to every string in it, the keys of objects too."""
    if redact is None:
        return value
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {redacted(key, redact): redacted(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, redact) for item in value]
    return value
