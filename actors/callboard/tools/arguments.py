"""Validating a call's arguments, however the server typed them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from callboard_protocol.codec import plain
from callboard_protocol.errors import Invalid, ToolError
from callboard_protocol.respell import respell

from ..spec.tool import Tool

MAX_PROBLEMS = 10


class Validator:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._typed = None if tool.signature is None else tool.signature.adapter.validator.validate_json
        if tool.signature is None:
            _ = self._schema  # a bad schema fails at start-up

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments as JSON and as the handler takes them. Raises `ToolError` with each field at fault."""
        if self._typed is None:
            if not self._schema.is_valid(arguments):
                arguments = respell(arguments, self._tool.parameters)
                if faults := [(f.absolute_path, f.message) for f in self._schema.iter_errors(arguments)]:
                    raise self._refusal(faults)
            return arguments, plain(arguments)
        try:
            return arguments, self._typed(to_json(arguments), strict=True)
        except ValidationError:
            arguments = respell(arguments, self._tool.parameters)
        try:
            return arguments, self._typed(to_json(arguments))
        except ValidationError as error:
            raise self._refusal((fault["loc"], fault["msg"]) for fault in error.errors()) from None

    @cached_property
    def _schema(self) -> Any:
        import jsonschema
        from referencing import Registry

        schema = self._tool.parameters
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise Invalid(f"the parameters of tool {self._tool.name!r} are no JSON Schema: {error.message}") from None
        return dialect(schema, registry=Registry())  # an empty registry fetches no remote $ref

    def _refusal(self, faults: Iterable[tuple[Iterable[Any], str]]) -> ToolError:
        lines = [f"- {'.'.join(map(str, path)) or 'arguments'}: {reason[-300:]}" for path, reason in faults]
        text = "\n".join([f"Invalid arguments for {self._tool.name}, so it did not run:", *lines[:MAX_PROBLEMS]])
        return ToolError(text, code="invalid_arguments")
