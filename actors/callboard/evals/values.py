"""Comparing what a case file says with what a run gave."""

import unicodedata
from typing import Any

from callboard_protocol.codec import plain


class Bare(str):
    """Unquoted YAML that reads as a number, true, false or null. It is text wherever text is meant."""

    value: Any


def typed(value: Any) -> Any:
    """A value from a case file as JSON."""
    if isinstance(value, Bare):
        return value.value
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    return [typed(item) for item in value] if isinstance(value, list) else plain(value)


def normal(text: str) -> str:
    """Editors and models differ in how they compose accents and end lines."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n")


def same(wanted: Any, got: Any) -> bool:
    if isinstance(got, str):
        return isinstance(wanted, str) and normal(wanted) == normal(got)
    if isinstance(got, dict):
        return isinstance(wanted, dict) and wanted.keys() == got.keys() and fits(wanted, got)
    if isinstance(got, list):
        return isinstance(wanted, list) and len(wanted) == len(got) and all(map(same, wanted, got))
    wanted = typed(wanted)
    return bool(wanted == got) and isinstance(wanted, bool) == isinstance(got, bool)


def fits(wanted: dict[str, Any], got: dict[str, Any]) -> bool:
    """Whether `got` has all of these fields, and perhaps more."""
    return all(key in got and same(value, got[key]) for key, value in wanted.items())
