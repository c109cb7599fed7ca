"""The whole protocol as one JSON Schema."""

import inspect
from typing import Any

from pydantic import TypeAdapter

from . import roles, wire
from .events import FACTS


def schema() -> dict[str, Any]:
    """It validates one line of the wire. `messages`, `events` and `roles` index the rest of its `$defs`."""
    types: dict[tuple[str, str], TypeAdapter[Any]] = {("frame", ""): wire.frame_type()}
    for tag, kind in wire.kinds().items():
        types |= {("body", tag): TypeAdapter(kind), ("reply", tag): wire.reply_type(kind)}
    types |= {("event", tag): TypeAdapter(fact) for tag, fact in FACTS.items()}
    found, definitions = TypeAdapter.json_schemas([(key, "validation", one) for key, one in types.items()])
    schemas = {key: one for (key, _), one in found.items()}
    for frame in wire.Frame.__args__:
        definitions["$defs"][frame.__name__]["required"].insert(0, "type")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "The Callboard protocol",
        "description": inspect.getdoc(schema),
        "version": wire.VERSION,
        "oneOf": schemas["frame", ""]["oneOf"],
        "roles": {role: [kind.tag for kind in roles.messages_of(role)] for role in roles.REPLACEABLE + roles.ADDED},
        "messages": {tag: {"body": schemas["body", tag], "reply": schemas["reply", tag]} for tag in wire.kinds()},
        "events": {tag: schemas["event", tag] for tag in sorted(FACTS)},
        **definitions,
    }
