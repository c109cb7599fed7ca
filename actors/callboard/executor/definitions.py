"""The fixed part of a request, worked out and stored once."""

from functools import cached_property
from typing import Any

from callboard_protocol.chat import Definition, ToolSpec
from callboard_protocol.codec import digest, dumps
from callboard_protocol.messages.store import Blob
from callboard_protocol.tokens import text_tokens
from callboard_protocol.wording import READ_RESULT

from ..spec.agent import Agent

SMALLER_THAN_ANY_WINDOW = 1_000
MIN_REPLY_ROOM = 256
USUAL_REPLY_ROOM = 16_384


class Offer:
    """A definition, with what each request needs to know of it."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        text = definition.model_dump_json()
        self.hash = digest(text)[:16]
        self.blob: Blob | None = Blob(session_id="", hash=self.hash, data=text.encode())
        """Until it is known to be stored."""
        self.instruction_tokens = text_tokens(definition.instructions or "")
        tools = [[tool.name, tool.description, tool.parameters] for tool in definition.tools]
        self.tokens = text_tokens(dumps([tools, definition.output_schema])) + 25 * len(tools)


class Toolset:
    """An agent with the tools that the registry lists for it."""

    def __init__(self, agent: Agent[Any], specs: tuple[ToolSpec, ...]) -> None:
        self.agent = agent
        self.specs = specs
        self.by_name = {spec.name: spec for spec in specs}
        self.alone = {agent.name: self}
        """The table of toolsets that every run with just this agent shares."""
        stated = agent.max_context_tokens or any(model.given_window for model in agent.models)
        self.sure_to_fit = 0 if stated else SMALLER_THAN_ANY_WINDOW
        """Below this there is no need to load the list of windows."""
        self._offers: dict[tuple[bool, bool, str | None], Offer] = {}

    def offer(self, tools: bool, reader: bool, typed_as: Agent[Any] | None) -> Offer:
        key = tools, reader, typed_as.name if typed_as else None
        if key not in self._offers:
            agent = self.agent
            definition = Definition(
                agent=agent.name,
                model=agent.models[0].name,
                instructions=agent.instructions if isinstance(agent.instructions, str) else None,
                tools=tuple(spec for spec in self.specs if tools and (reader or spec.name != READ_RESULT)),
                output_schema=typed_as.output_schema if typed_as else None,
            )
            self._offers[key] = Offer(definition)
        return self._offers[key]

    @cached_property
    def window_budget(self) -> int | None:
        """The smallest window among the agent's models, less room for the reply."""
        budgets = [
            window
            - min(
                window // 2,
                model.max_output_tokens or max(MIN_REPLY_ROOM, min(USUAL_REPLY_ROOM, window // 4)),
            )
            for model in self.agent.models
            if (window := model.context_window)
        ]
        return min(budgets, default=None)


class Definitions:
    def __init__(self) -> None:
        self._toolsets: dict[str, Toolset] = {}

    def toolset(self, agent: Agent[Any], specs: tuple[ToolSpec, ...]) -> Toolset:
        known = self._toolsets.get(agent.name)
        if known is None or (known.specs is not specs and known.specs != specs):
            known = self._toolsets[agent.name] = Toolset(agent, specs)
        return known
