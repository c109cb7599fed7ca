"""JSON Schemas, fitted to the subset that each provider can enforce.

A fitted schema only guides the model: the answer is still validated against the original. So a rule that a
provider cannot take moves into the description, and a schema that cannot be fitted at all gives None.
"""

import re
from dataclasses import dataclass
from typing import Any

from callboard_protocol.codec import dumps, loads

Schema = dict[str, Any]

STRUCTURE = frozenset({"type", "title", "description", "enum", "required"})
NOISE = frozenset({"$schema", "$id", "$comment", "discriminator", "additionalProperties"})
FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})
WRAPPER = "value"
FENCED = re.compile(r"```(?:json)?[ \t]*\n?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Subset:
    keywords: frozenset[str]
    closed: bool = True
    """Objects must list every property, and every value needs a type."""
    all_required: bool = False
    recursive: bool = True


BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
OPENAI = Subset(BOUNDS | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}, all_required=True)
ANTHROPIC = Subset(frozenset(), recursive=False)
GEMINI = Subset(BOUNDS, closed=False)


class _Unfit(Exception):
    pass


def rooted(schema: Schema) -> Schema:
    """The schema with a reference at its root written out."""
    target = schema.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def parameters(schema: Schema) -> Schema:
    """A tool's parameters, which every provider wants to be an object."""
    return {"type": "object", "properties": {}} | rooted(schema)


def wrapped(schema: Schema) -> Schema:
    """An object whose one property is `schema`, for providers that take nothing else at the root."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    outer = {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER]}
    return outer | ({"$defs": schema["$defs"]} if "$defs" in schema else {})


def fit(schema: Schema, subset: Subset) -> Schema | None:
    try:
        if not subset.recursive and _is_recursive(schema):
            return None
        return dict(_fit(schema, subset))
    except _Unfit:
        return None


def answer(text: str, unwrap: bool) -> str:
    """The JSON in a typed answer, without a code fence or our wrapper. Anything else is left as it is."""
    fenced = FENCED.search(text)
    for candidate in (text, text.rpartition("</think>")[2], fenced[1] if fenced else ""):
        try:
            value = loads(candidate)
        except ValueError:
            continue
        if unwrap and isinstance(value, dict) and list(value) == [WRAPPER]:
            return dumps(value[WRAPPER])
        return candidate
    return text


def _fit(node: Any, subset: Subset) -> Any:
    if not isinstance(node, dict):
        node = {}
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    fitted: Schema = {}
    hints = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            fitted[key] = {name: _fit(child, subset) for name, child in value.items()}
        elif key in ("anyOf", "oneOf"):
            fitted["anyOf"] = [_fit(child, subset) for child in value]
        elif key == "items":
            fitted[key] = _fit(value, subset)
        elif key == "prefixItems" and not subset.closed:
            fitted[key] = [_fit(child, subset) for child in value]
        elif key in ("allOf", "prefixItems", "patternProperties"):
            raise _Unfit
        elif key == "const":
            fitted["enum"] = [value]
        elif key in STRUCTURE or key in subset.keywords or (key == "format" and value in FORMATS):
            fitted[key] = value
        elif key not in NOISE:
            hints.append(f"{key}: {dumps(value)}")
    if hints:
        fitted["description"] = f"{fitted.get('description', '')} ({', '.join(hints)})".lstrip()
    if subset.closed:
        _close(node, fitted, subset)
    elif isinstance(extra := node.get("additionalProperties"), dict | bool):
        fitted["additionalProperties"] = _fit(extra, subset) if isinstance(extra, dict) else extra
    return fitted


def _close(node: Schema, fitted: Schema, subset: Subset) -> None:
    kind = fitted.get("type")
    if not (kind or "anyOf" in fitted or "enum" in fitted) or (kind == "array" and "items" not in fitted):
        raise _Unfit
    if kind == "object" or (isinstance(kind, list) and "object" in kind):
        if node.get("additionalProperties") or "properties" not in node:
            raise _Unfit  # closing a mapping would leave the model nothing but {}
        fitted["additionalProperties"] = False
        if subset.all_required:
            fitted["required"] = list(fitted["properties"])


def _is_recursive(schema: Schema) -> bool:
    uses = {
        name: set(re.findall(r'"\$ref":"#/\$defs/([^"]+)"', dumps(definition)))
        for name, definition in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        for name in leaves:
            del uses[name]
    return bool(uses) or '"$ref":"#"' in dumps(schema)
