"""A function's type hints and docstring, as a tool's description and JSON Schema."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from callboard_protocol.errors import Invalid

from .tool_context import ToolContext


class Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, scope: Mapping[str, Any]) -> None:
        """`scope` holds the names where the tool was defined, for annotations that are strings."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"tool {name!r} is a generator; return the result, and report with ctx.progress")
        original = inspect.unwrap(getattr(function, "func", function))
        self.description, described = _read_docstring(inspect.getdoc(original) or "")
        self.context_parameter: str | None = None
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid")
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise Invalid(f"tool {name!r} must take {parameter.name!r} by keyword, as models name arguments")
            if parameter.name == "self" and parameter.annotation is parameter.empty:
                raise Invalid(f"tool {name!r} is an unbound method; write tool(instance.{name}) instead")
            if parameter.kind is parameter.VAR_KEYWORD:
                config["extra"] = "allow"
            elif (hint := _hint(parameter, original, name, scope)) is ToolContext:
                self.context_parameter = parameter.name
            elif parameter.default is parameter.empty:
                fields[parameter.name] = hint
            else:
                default = parameter.default
                fields[parameter.name] = Annotated[hint, default if isinstance(default, FieldInfo) else Field(default)]
        try:
            arguments = with_config(config)(TypedDict("Arguments", fields))  # type: ignore[operator]
            self.adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(arguments)
            self.schema = self.adapter.json_schema(schema_generator=Untitled)
        except PydanticUserError as error:
            raise Invalid(f"tool {name!r} has a parameter whose type JSON cannot express: {error}") from error
        self.schema.pop("title", None)
        for parameter_name, schema in self.schema["properties"].items():
            if parameter_name in described:
                schema.setdefault("description", described[parameter_name])


def _hint(parameter: inspect.Parameter, function: Any, tool: str, scope: Mapping[str, Any]) -> Any:
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    if isinstance(hint, str) and re.match(r"['\"]?(\w+\.)*ToolContext\b", hint):
        return ToolContext  # its type argument need not be resolvable
    try:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        hint = typing.get_type_hints(holder, getattr(function, "__globals__", {}), dict(scope), True)["hint"]
    except NameError as error:
        raise Invalid(f"tool {tool!r}: cannot resolve the type of {parameter.name!r}: {error}") from error
    options = typing.get_args(hint) if type(None) in typing.get_args(hint) else (hint,)
    return ToolContext if any((typing.get_origin(one) or one) is ToolContext for one in options) else hint


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, with any usage examples, and each parameter's own."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    if not parsed.meta:
        return text, {}
    parts = [(parsed.description or "").strip()]
    if parsed.returns and parsed.returns.description:
        parts.append(f"Returns: {parsed.returns.description}")
    for example in parsed.examples:
        parts.append("Example:\n" + "\n".join(filter(None, (example.snippet, example.description))))
    described = {parameter.arg_name: parameter.description for parameter in parsed.params if parameter.description}
    return "\n\n".join(filter(None, parts)), described
