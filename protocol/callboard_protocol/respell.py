"""Reading a value that has the wrong JSON type, wherever its schema leaves it one meaning."""

import contextlib
import math
from typing import Any

from .codec import dumps, loads, plain

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_HOPS = 16


def respell(value: Any, schema: Any, root: Any = None) -> Any:
    """`"3"` for an integer, `3` for a string, JSON inside a string, null for an optional field: at any depth."""
    root = schema if root is None else root
    options = _options(schema, root, _MAX_HOPS)
    allowed = {kind for option in options for kind in _kinds(option)}
    if allowed and all(map(_kinds, options)) and not _fits(value, allowed):
        value = _converted(value, allowed)
    options = [option for option in options if _fits(value, _kinds(option)) or not _kinds(option)]
    if isinstance(value, list):
        return [respell(item, _any_of([_item(option, i) for option in options]), root) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    options = [option for option in options if _tag_matches(value, option)] or options
    result = {}
    for key, item in value.items():
        declared = [option["properties"][key] for option in options if key in option.get("properties", ())]
        member = _any_of(declared or [option.get("additionalProperties") for option in options])
        optional = declared and not any(key in option.get("required", ()) for option in options)
        if item is None and optional and not _nullable(member, root):
            continue
        result[key] = respell(item, member, root)
    return result


def _converted(value: Any, allowed: set[str]) -> Any:
    if isinstance(value, str):
        spelt = value.strip()
        with contextlib.suppress(ValueError):
            if not math.isfinite(float(spelt)):  # or a lenient validator would take it, and it passes any comparison
                return f"not finite: {spelt}"
        try:
            parsed = plain(loads({"True": "true", "False": "false", "None": "null"}.get(spelt, spelt)))
        except ValueError:
            return value
        parsed = _converted(parsed, allowed - {"string"}) if not _fits(parsed, allowed) else parsed
        return parsed if _fits(parsed, allowed) else value
    if isinstance(value, float) and value.is_integer() and "integer" in allowed:
        return int(value)
    # As text, a boolean cannot be mistaken for the number 1.
    if isinstance(value, bool) or (isinstance(value, int | float) and "string" in allowed):
        return dumps(value)
    return value


def _options(schema: Any, root: Any, hops: int) -> list[dict[str, Any]]:
    """The alternatives that a schema allows, with references followed."""
    if not isinstance(schema, dict) or not hops:
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        target = root if reference.startswith("#") else None
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        return _options(target, root, hops - 1)
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if branches and "properties" not in schema and "type" not in schema:
        return [option for branch in branches for option in _options(branch, root, hops - 1)]
    return [schema]


def _kinds(option: dict[str, Any]) -> set[str]:
    if "type" in option:
        return {option["type"]} if isinstance(option["type"], str) else set(option["type"])
    choices = [option["const"]] if "const" in option else option.get("enum", ())
    return {_TYPES[type(choice)] for choice in choices} or ({"object"} if "properties" in option else set())


def _fits(value: Any, kinds: set[str]) -> bool:
    return _TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)


def _nullable(schema: Any, root: Any) -> bool:
    return any("null" in (_kinds(option) or {"null"}) for option in _options(schema, root, _MAX_HOPS))


def _tag_matches(value: dict[str, Any], option: dict[str, Any]) -> bool:
    members = option.get("properties", {}).items()
    return all(value.get(key, m["const"]) == m["const"] for key, m in members if type(m) is dict and "const" in m)


def _item(option: dict[str, Any], index: int) -> Any:
    leading = option.get("prefixItems", ())
    return leading[index] if index < len(leading) else option.get("items")


def _any_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
