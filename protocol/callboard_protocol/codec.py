"""The one way in which values become JSON.

`plain` never raises, and what it returns survives `loads(dumps(...))` unchanged. That is why a live run sees
exactly what recovery would read.
"""

import base64
import dataclasses
import hashlib
import math
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from enum import Enum
from types import SimpleNamespace
from typing import Any

import pydantic_core
from pydantic import BaseModel

from .base import Slim

MAX_DEPTH = 64
# Python and JSON parsers both refuse integers of more than 4,300 digits.
MAX_INTEGER_BITS = 14_000


def clean(text: str) -> str:
    """`text` with each lone surrogate, which UTF-8 cannot carry, replaced by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain(value: object) -> Any:
    """A copy of `value` made only of JSON's types."""
    return clean(value) if type(value) is str else _plain(value, ())


def dumps(value: Any) -> str:
    """Compact JSON text of a plain value. Integers of any size stay exact."""
    return pydantic_core.to_json(value).decode()


def loads(text: str | bytes) -> Any:
    """Parse strict JSON, raising `ValueError` otherwise."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


def json_in(answer: str) -> Any:
    """The JSON that a model answered with, which it may have put in a code fence. Raises `ValueError`."""
    try:
        return plain(loads(answer))
    except ValueError:
        start, end = answer.find("```"), answer.rfind("```")
        if start == end:
            raise
        return plain(loads(answer[start + 3 : end].removeprefix("json")))


def as_text(value: Any) -> str:
    """How a model reads a plain value: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else dumps(value)


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:32]


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    try:
        kind = type(value)
        if kind is str:
            return clean(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() <= MAX_INTEGER_BITS else hex(value)
        if kind is float:
            return value if math.isfinite(value) else dumps(value)
        if id(value) in parents:
            return "[circular reference]"
        if len(parents) >= MAX_DEPTH:
            return "[nested too deeply]"
        parents = (*parents, id(value))
        if isinstance(value, Mapping):
            return _plain_mapping(value, parents)
        if isinstance(value, list | tuple | Set | ValuesView | deque):
            return [_plain(item, parents) for item in value]
        return _plain(_simplify(value), parents)
    except Exception:
        return f"[unreadable {type(value).__name__}]"


def _plain_mapping(mapping: Mapping[Any, Any], parents: tuple[int, ...]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, item in mapping.items():
        name = as_text(_plain(key, parents))
        while name in result:  # 1 and "1" are different keys with one spelling
            name += "_"
        result[name] = _plain(item, parents)
    return result


def _simplify(value: Any) -> Any:
    """One step from an arbitrary object towards JSON's types."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, BaseModel | Slim):
        return value.model_dump(by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, BaseException):
        return str(value)
    if hasattr(value, "tolist"):  # arrays and NumPy scalars
        return value.tolist()
    if hasattr(value, "__next__"):  # an iterator may never end
        return repr(value)
    return pydantic_core.to_jsonable_python(value, fallback=str)
