"""The OpenAPI document, made from the same table as the routes."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from .endpoint import Operation
from .showing import Problem

_REFERENCE = "#/components/schemas/{model}"
_HEALTH = {
    "operationId": "health",
    "summary": "Whether the runtime is open.",
    "security": [],
    "responses": {"200": {"description": "It is."}, "503": {"description": "It is not."}},
}


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    named = (shape for one in operations for shape in (one.query, one.body, one.gives) if isinstance(shape, type))
    adapters: dict[type, TypeAdapter[Any]] = {shape: TypeAdapter(shape) for shape in (Problem, *named)}
    references, schemas = TypeAdapter.json_schemas(
        [(shape, "validation", adapter) for shape, adapter in adapters.items()], ref_template=_REFERENCE
    )

    def content(shape: type | str) -> dict[str, Any]:
        return {shape: {}} if isinstance(shape, str) else {"application/json": {"schema": reference(shape)}}

    def reference(shape: type) -> dict[str, Any]:
        return references[shape, "validation"]

    paths: dict[str, Any] = {"/healthz": {"get": _HEALTH}}
    for one in operations:
        query = schemas["$defs"][reference(one.query)["$ref"].rpartition("/")[2]] if one.query else {}
        answer = {"description": "Done.", "content": content(one.gives)}
        paths.setdefault(one.path, {})[one.method.lower()] = {
            "operationId": one.handler.__name__,
            "summary": inspect.getdoc(one.handler),
            "parameters": _parameters(one.path, query),
            "responses": {
                "200": answer,
                **({"202": answer | {"description": "Stored."}} if (one.method, one.path) == ("POST", "/runs") else {}),
                "default": {"description": "An error, with a stable code.", "content": content(Problem)},
            },
            **({"requestBody": {"content": content(one.body)}} if one.body else {}),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Callboard", "version": version("callboard")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _parameters(path: str, query: dict[str, Any]) -> list[dict[str, Any]]:
    segment = {"in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
    return [{"name": name, **segment} for name in re.findall(r"{(\w+)}", path)] + [
        {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
        for name, schema in query.get("properties", {}).items()
    ]
