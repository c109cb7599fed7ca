"""The `tools` role."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any

from callboard_protocol.chat import ToolSpec
from callboard_protocol.codec import clean
from callboard_protocol.errors import CallboardError, Failure, NotFound, ToolError
from callboard_protocol.messages.tools import (
    CheckCall,
    CloseRun,
    ListTools,
    OpenRun,
    RunInfo,
    RunTool,
    ToolOutcome,
    Verdict,
)

from ..kernel import Actor, handles
from ..spec import usercode
from ..spec.agent import Agent
from ..spec.hooks import RunContext
from ..spec.tool import Tool, tool
from ..spec.tool_context import ToolContext
from . import outcomes
from .deps import HeldDeps
from .invoke import invoke
from .offered import OfferedTool
from .sources import Sources
from .toolbox import Toolbox, own_tools

GO_AHEAD = Verdict()


class ToolRegistry(Actor):
    role = "tools"

    def __init__(self, agents: Mapping[str, Agent[Any]], deps: Callable[..., Any] | None = None) -> None:
        self._toolboxes = {name: Toolbox(name, own_tools(agent, agents)) for name, agent in agents.items()}
        self._sources = Sources(agents, self._toolboxes)
        self._deps_factory = deps

    async def start(self) -> None:
        await self.restart()
        await self._sources.open(self.system)

    async def stop(self) -> None:
        await self._sources.close()

    async def restart(self) -> None:
        self._deps: dict[tuple[str, int], HeldDeps] = {}

    @handles
    def list_tools(self, message: ListTools) -> tuple[ToolSpec, ...]:
        return self._toolbox(message.agent).specs

    @handles
    def open_run(self, message: OpenRun) -> Awaitable[None] | None:
        return None if self._deps_factory is None else self._enter(message.run)

    @handles
    def close_run(self, message: CloseRun) -> Awaitable[None] | None:
        held = self._deps.pop((message.run.root_id, message.run.epoch), None)
        if held is None:
            return None
        held.release()
        return _wait_to_leave(held)

    @handles
    def check(self, call: CheckCall) -> Verdict | Awaitable[Verdict]:
        try:
            tool, validator = self._toolbox(call.agent).find(call.name)
            spelt, validated = validator.read(call.arguments)
        except Exception as error:  # a validator in the tool's own types can raise anything
            fault = outcomes.from_error(call.name, error)
            return Verdict(refusal=Failure(code=fault.code or "error", message=fault.output))
        if tool.authorize is not None or tool.approval is not False:
            return self._apply_rules(call, tool, spelt, validated)
        return GO_AHEAD if spelt is call.arguments else Verdict(arguments=spelt)

    @handles
    async def run(self, call: RunTool) -> ToolOutcome:
        try:
            tool, validator = self._toolbox(call.agent).find(call.name)
            _, validated = validator.read(call.arguments)
            context = await self._context(call) if tool.takes_context else None
        except Exception as error:
            return outcomes.from_error(call.name, error)
        if type(tool) is OfferedTool:
            return await tool.run(call.model_copy(update={"arguments": validated}))
        return await invoke(tool, validated, context)

    async def _apply_rules(
        self, call: CheckCall, tool: Tool, spelt: dict[str, Any], validated: dict[str, Any]
    ) -> Verdict:
        """Both rules fail closed: one that raises denies the call, or sends it to a person."""
        if type(tool) is OfferedTool:
            return await tool.verdict(call.model_copy(update={"arguments": validated}))
        context = await self._context(call)
        try:
            if tool.authorize and not await usercode.call(
                "the authorize rule", tool.authorize, validated, context, bool
            ):
                raise ToolError("this run is not allowed to make it")
        except CallboardError as error:
            return Verdict(refusal=Failure(code="denied", message=clean(f"The call was denied: {error}.")))
        needed = tool.approval and not call.approved
        if needed and callable(tool.approval):
            try:
                needed = await usercode.call("the approval rule", tool.approval, validated, context, bool)
            except CallboardError:
                needed = True
        return Verdict(arguments=spelt, needs_approval=bool(needed), approval_timeout=tool.approval_timeout)

    async def _context(self, call: CheckCall | RunTool) -> ToolContext:
        if self._deps_factory is None:
            return ToolContext(call, None, self.system)
        await self._enter(call.run)  # again, if this actor has restarted since the run was opened
        return ToolContext(call, self._deps[call.run.root_id, call.run.epoch].value, self.system)

    async def _enter(self, run: RunInfo) -> None:
        assert self._deps_factory is not None
        held = self._deps.get((run.root_id, run.epoch))
        if held is None:
            held = self._deps[run.root_id, run.epoch] = HeldDeps()
            self.spawn(held.hold(self._deps_factory, RunContext.of(run)))
        await held.entered.wait()
        if held.error is not None:
            raise held.error

    def _toolbox(self, agent: str) -> Toolbox:
        if agent not in self._toolboxes:
            raise NotFound(f"this runtime has no agent {agent!r}")
        return self._toolboxes[agent]


class Toolset(ToolRegistry):
    """A plug-in that offers these tools to the agents named, by default to all. It can run in a `Subprocess`."""

    role = "toolset"

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]], *, agents: Collection[str] | None = None) -> None:
        super().__init__({})
        self._offered = Toolbox("of a toolset", (one if isinstance(one, Tool) else tool(one) for one in tools))
        self._agents = {agents} if isinstance(agents, str) else agents

    def _toolbox(self, agent: str) -> Toolbox:
        return self._offered if self._agents is None or agent in self._agents else Toolbox(agent, ())


async def _wait_to_leave(held: HeldDeps) -> None:
    await held.left.wait()
