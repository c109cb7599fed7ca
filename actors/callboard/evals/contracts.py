"""Reviewing what a model is told about its tools."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from callboard_protocol.chat import ToolSpec
from callboard_protocol.codec import dumps
from callboard_protocol.errors import ToolError
from callboard_protocol.tokens import text_tokens

from ..spec.agent import Agent
from ..spec.tool import Tool
from ..tools.arguments import Validator
from ..tools.builtin import memory_tools, result_reader
from .stage import Stage

ALIKE = 0.8
"""The share of two descriptions' three-letter pieces that they must have in common. It suits any script."""

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str
    message: str


@dataclass(frozen=True)
class Contract:
    """One tool of one agent. `tokens` estimates what it adds to every request."""

    agent: str
    tool: str
    tokens: int
    findings: list[Finding]


async def check_contracts(agents: Iterable[Agent[Any]], options: Mapping[str, Any] | None = None) -> list[Contract]:
    """Review every tool of these agents and of those they reach. MCP servers are asked only for their lists."""
    stage = Stage(agents, options or {}, None)
    async with stage.runtime:
        listed = await stage.tools()
    contracts = []
    for name, agent in stage.agents.items():
        own = {tool.name: tool for tool in agent.tools if isinstance(tool, Tool)}
        specs = [spec for spec in listed[name] if spec != result_reader().spec]
        built_in = [tool.spec for tool in memory_tools()]
        descriptions = {spec.name: _description(spec, own.get(spec.name), stage.agents) for spec in specs}
        findings = {
            spec.name: [] if spec in built_in else list(_review(spec, descriptions[spec.name], own.get(spec.name)))
            for spec in specs
        }
        for first, second in _alike(descriptions):
            message = f"its description is nearly that of {first}, so a model cannot tell which to call"
            findings[second].append(Finding("warning", "similar_description", message))
        for spec in specs:
            tokens = text_tokens(dumps(spec.model_dump(include={"name", "description", "parameters"})))
            contracts.append(Contract(name, spec.name, tokens, findings[spec.name]))
    return contracts


def _description(spec: ToolSpec, tool: Tool | None, agents: Mapping[str, Agent[Any]]) -> str:
    """What its author wrote, without the examples and stock phrases that are added to it."""
    return (tool or agents.get(spec.agent or "") or spec).description.strip()


def _review(spec: ToolSpec, description: str, tool: Tool | None) -> Iterator[Finding]:
    if not description:
        yield Finding("error", "no_description", "it has no description, so a model knows only its name")
    if bare := list(_undescribed(spec.parameters)):
        yield Finding("warning", "undescribed_parameter", f"no description for: {', '.join(bare)}")
    if tool is None:
        return
    for number, example in enumerate(tool.examples, 1):
        try:
            spelt, _ = Validator(tool).read(example)
            fault = None if spelt == example else f"it should be spelt {dumps(spelt)}"
        except ToolError as error:
            fault = " ".join(str(error).splitlines()[1:])
        if fault is not None:
            yield Finding("error", "bad_example", f"example {number} does not fit the schema: {fault}")
    if not tool.declares_idempotency:
        message = "it counts as having side effects; say idempotent=True or idempotent=False"
        yield Finding("warning", "undeclared_idempotency", message)


def _undescribed(schema: Mapping[str, Any]) -> Iterator[str]:
    definitions = schema.get("$defs", {})
    parts: list[tuple[str, Any]] = [("", schema), *((f"{name}.", part) for name, part in definitions.items())]
    for prefix, part in parts:
        if not isinstance(part, dict):
            continue
        parts += ((prefix, inner) for inner in (part.get("items"), *part.get("anyOf", ()), *part.get("oneOf", ())))
        for name, field in part.get("properties", {}).items():
            parts.append((f"{prefix}{name}.", field))
            described = field if isinstance(field, dict) else {}
            target = definitions.get(described.get("$ref", "").rpartition("/")[2])
            if not (described.get("description", "").strip() or (isinstance(target, dict) and "description" in target)):
                yield prefix + name


def _alike(descriptions: Mapping[str, str]) -> Sequence[tuple[str, str]]:
    texts = {name: " ".join(re.findall(r"\w+", text.casefold())) for name, text in descriptions.items() if text}
    pieces = {name: {text[at : at + 3] for at in range(max(len(text) - 2, 1))} for name, text in texts.items()}
    return [
        (first, second)
        for (first, ours), (second, theirs) in combinations(pieces.items(), 2)
        if 2 * len(ours & theirs) >= ALIKE * (len(ours) + len(theirs))
    ]
