"""What a case may say. Anything else is a mistake, and so is an assertion that could not fail."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from callboard_protocol.codec import clean, dumps, loads

from ..spec.agent import Agent
from ..spec.model import Model
from .values import Bare, normal, typed

T = TypeVar("T")


def _text(value: Any) -> Any:
    return clean(str(value)) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _number(value: Any) -> Any:
    """2.0 and "2" mean 2, but true does not mean 1."""
    value = typed(value)
    return dumps(value) if isinstance(value, bool) else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return normal(text)


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    validator_of(dumps(schema))
    return schema


@cache
def validator_of(schema_json: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    schema = loads(schema_json)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"it is no JSON Schema: {error.message}") from None
    # JSON Schema ignores a keyword that it does not know, so a misspelt one would accept anything.
    known = {*Draft202012Validator.VALIDATORS, *_OTHER_KEYWORDS}
    parts = [schema]
    for part in parts:
        if isinstance(part, dict):
            _refuse_unknown([key for key in part if not key.startswith(("$", "x-"))], known)
            parts += DRAFT202012.subresources_of(part)
    # An empty registry fetches no remote $ref.
    return Draft202012Validator(schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)


_OTHER_KEYWORDS = "title description default examples deprecated definitions then else minContains maxContains".split()  # noqa: SIM905


def _refuse_unknown(keys: Any, known: Any) -> None:
    for key in keys:
        if key not in known:
            close = get_close_matches(key, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(sorted(known))}"
            raise ValueError(f"unknown key {key!r}; {hint}")


Text = Annotated[str, BeforeValidator(_text), AfterValidator(_not_blank)]
Many = Annotated[list[T], BeforeValidator(_listed)]
Some = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1)]
Json = Annotated[Any, BeforeValidator(typed)]
Count = Annotated[int, Field(ge=0, strict=False), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=False), BeforeValidator(_number)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_with_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("it should be a mapping of keys to values")
        _refuse_unknown(data, _keys(cls))
        for key, value in data.items():
            if value is None and key not in ("equals", "result"):
                raise ValueError(f"{key!r} has no value; leave it out, or quote YAML text that begins with #")
        return data


@cache
def _keys(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class Stub(Strict):
    """The answer to calls that have at least these arguments."""

    arguments: dict[str, Any] = Field(default_factory=dict)
    result: Json = None
    error: Text | None = None

    @model_validator(mode="after")
    def _one_answer(self) -> Self:
        if len(self.model_fields_set & {"result", "error"}) != 1:
            raise ValueError("a stub has either 'result' or 'error'")
        return self


class Call(Strict):
    tool: Text
    arguments: dict[str, Any] = Field(default_factory=dict)
    times: Count | None = None


class Expect(Strict):
    status: Annotated[Literal["completed", "failed"], BeforeValidator(_text)] = "completed"
    error: Text | None = None
    check: Annotated[bool, BeforeValidator(typed)] | None = None
    equals: Any = None
    contains: Some[Text] = []
    not_contains: Some[Text] = []
    matches: Some[Annotated[Text, AfterValidator(_pattern)]] = []
    fits_schema: Annotated[dict[str, Any], Field(min_length=1), BeforeValidator(typed), AfterValidator(_schema)] = (
        Field(default={}, alias="schema")
    )
    function: Some[Text] = []
    judge: Some[Text] = []
    tools: Some[Text] = []
    only_tools: Many[Text] | None = None
    forbidden_tools: Some[Text] = []
    order: Annotated[list[Text], Field(min_length=2)] = []
    calls: Some[Call] = []
    replans: Count | None = None
    max_steps: Count | None = None
    max_duplicates: Count | None = None
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    max_seconds: Amount | None = None

    @model_validator(mode="after")
    def _asserts_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("it asserts nothing")
        return self


class Message(Strict):
    role: Annotated[Literal["user", "assistant", "tool"], BeforeValidator(_text)]
    content: Annotated[str, BeforeValidator(_text)] = ""
    tool_calls: Json = None
    tool_call_id: Text | None = None


@dataclass(eq=False)
class App:
    """What a case file's Python file holds."""

    agents: list[Agent[Any]]
    options: dict[str, Any]
    functions: dict[str, Callable[..., Any]]
    judge: str | Model | None


class Spec(Strict):
    """A case as it is written."""

    name: Text
    input: Annotated[Any, BeforeValidator(lambda value: _text(value) if isinstance(value, Bare) else typed(value))]
    expect: Expect
    tags: Many[Text] = []
    app: Text | None = None
    agent: Text | None = None
    files: Many[Text] = []
    history: list[Message] = []
    memories: Many[Text] = []
    context: Json = None
    user_id: Text | None = None
    stubs: dict[str, Some[Stub]] = {}
    approve: Many[Text] = []
    timeout: Annotated[Amount, Field(gt=0)] = 300


@dataclass(eq=False, repr=False)
class Case:
    """A case, with the file that it came from and the agent that it tests."""

    spec: Spec
    path: Path
    line: int
    app: App
    agent: str

    def __repr__(self) -> str:
        return self.spec.name
