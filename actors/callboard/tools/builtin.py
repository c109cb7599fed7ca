"""The tools that the runtime offers by itself."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field

from callboard_protocol.codec import as_text
from callboard_protocol.errors import Invalid, ToolError
from callboard_protocol.events import ToolResult
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.memory import Forget, Kind, Recall, Remember, Scope
from callboard_protocol.messages.store import ReadEvents
from callboard_protocol.messages.tools import RunTool
from callboard_protocol.wording import READ_RESULT

from ..spec.agent import Agent
from ..spec.tool import Tool, tool
from ..spec.tool_context import ToolContext

PAGE_CHARS = 4_000
MAX_MATCHES = 10
MATCH_MARGIN = 150


async def _read_result(
    ctx: ToolContext, call_id: str, offset: Annotated[int, Field(ge=0)] = 0, search: str = ""
) -> str:
    """Read more of a tool result that was cut: a page from `offset`, or the places where `search` occurs."""
    if not isinstance(ctx.call, RunTool) or ctx.call.source is None:
        raise ToolError(f"There is no stored result for call_id {call_id!r}.")
    run_id, seq = ctx.call.source
    page = await ctx.system.ask("store", ReadEvents(run_id=run_id, after=seq - 1, entries=1))
    [result] = (line.fact for line in decode_lines(page.events) if line.seq == seq)
    assert isinstance(result, ToolResult)
    text = as_text(result.output)
    if not search:
        end = min(len(text), offset + PAGE_CHARS)
        return f"[characters {offset} to {end} of {len(text)}]\n{text[offset:end]}"
    matches: list[str] = []
    while len(matches) < MAX_MATCHES and (at := text.find(search, offset)) >= 0:
        offset = at + len(search) + MATCH_MARGIN
        matches.append(f"[at {at}] {text[max(0, at - MATCH_MARGIN) : offset]}")
    return "\n".join(matches) or "No match."


async def remember(ctx: ToolContext, text: str, kind: Kind = "fact", id: str | None = None) -> str:
    """Keep something about the user for later conversations. Give the id of a memory to replace it."""
    message = Remember(
        scope=_scope(ctx),
        text=text,
        kind=kind,
        long_term=ctx.user_id is not None,
        id=id or ctx.idempotency_key[:12],
    )
    try:
        return f"Remembered as {(await ctx.system.ask('memory', message)).id}."
    except Invalid as error:
        raise ToolError(str(error)) from error


async def recall(ctx: ToolContext, query: str) -> list[dict[str, Any]]:
    """Search what has been remembered about the user."""
    found = await ctx.system.ask("memory", Recall(scope=_scope(ctx), query=query))
    return [memory.model_dump(include={"id", "kind", "text"}) for memory in found]


async def forget(ctx: ToolContext, id: str) -> str:
    """Delete the memory that has this id."""
    return "Forgotten." if await ctx.system.ask("memory", Forget(scope=_scope(ctx), id=id)) else "No such memory."


def _scope(ctx: ToolContext) -> Scope:
    return Scope(user_id=ctx.user_id, session_id=ctx.session_id)


@cache
def result_reader() -> Tool:
    return tool(_read_result, name=READ_RESULT, idempotent=True)


@cache
def memory_tools() -> tuple[Tool, ...]:
    return tuple(tool(function, idempotent=True) for function in (remember, recall, forget))


def delegation(agent: Agent[Any]) -> Tool:
    """A sub-agent as the model sees it. The executor starts the child run, so the function only gives the shape."""

    def ask(
        input: Annotated[str, Field(description="The whole task: the agent sees nothing else.")],
    ) -> None: ...

    made = tool(ask, name=agent.name, description=agent.description or f"Give a task to the {agent.name} agent.")
    made.spec = made.spec.model_copy(update={"agent": agent.name})
    return made


def handoff(agent: Agent[Any]) -> Tool:
    description = f"Hand this conversation to the {agent.name} agent. {agent.description}".strip()
    made = tool(lambda: None, name=f"transfer_to_{agent.name}", description=description)
    made.spec = made.spec.model_copy(update={"agent": agent.name, "handoff": True})
    return made
