"""What takes the place of models, tools and memory in a replay. None of it can reach a real one."""

import asyncio
import copy
from collections.abc import Iterable, Mapping
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.chat import File, Reply, ToolSpec
from callboard_protocol.errors import ModelError
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.memory import Memory, Recall
from callboard_protocol.messages.tools import RunTool, ToolOutcome

from ..kernel import Actor, handles
from ..plugins import Wrapper
from ..spec.agent import Agent, ToolSource
from ..spec.hooks import Hooks
from ..spec.tool import Tool
from ..spec.usercode import accepts
from ..tools import ToolRegistry
from ..tools.toolbox import own_tools
from .journals import memories_in
from .marks import Lane, call_lane, step_lane
from .stage import Agents, recast


class Cues:
    """The calls that wait for their recorded answer, by the replay's run id and lane."""

    def __init__(self) -> None:
        self.waiting: dict[tuple[str, Lane], asyncio.Future[ev.Fact]] = {}
        self.asked = asyncio.Event()

    async def answer(self, run_id: str, lane: Lane) -> ev.Fact:
        self.waiting[run_id, lane] = asyncio.get_running_loop().create_future()
        self.asked.set()
        return await self.waiting[run_id, lane]


class RecordedModels(Actor):
    role = "llm"

    def __init__(self, cues: Cues) -> None:
        self._cues = cues

    @handles
    async def complete(self, request: Complete) -> Reply:
        fact = await self._cues.answer(request.run_id, step_lane(request.step))
        if isinstance(fact, ev.ModelResponse):
            return fact.reply
        failure = dict(fact)["error" if isinstance(fact, ev.ModelFailed) else "reason"]
        raise ModelError(failure.message, code=failure.code)


class RecordedTools(ToolRegistry):
    """Checks each call against today's tool, and answers it from the recording."""

    def __init__(self, agents: Agents, cues: Cues, files: Mapping[str, bytes]) -> None:
        super().__init__(agents)
        self._cues, self._files = cues, files

    @handles
    async def recorded_result(self, call: RunTool) -> ToolOutcome:
        fact = await self._cues.answer(call.run.run_id, call_lane(call.call_id))
        assert isinstance(fact, ev.ToolResult)
        output = fact.output
        if fact.status == "unknown":  # the executor words the cause again
            before, after = wording.unknown_outcome("\0").split("\0")
            output = output.removeprefix(before).removesuffix(after)
        files = tuple(File(data=self._files[ref.hash], media_type=ref.media_type, name=ref.name) for ref in fact.files)
        return ToolOutcome(
            status=fact.status, output=output, code=fact.code, files=files, check=fact.check, pins=fact.pins
        )


class RecordedMemory(Wrapper):
    role = "memory"

    def __init__(self, recalled: Mapping[str, str]) -> None:
        """`recalled` holds each briefing's text, by its run's input."""
        self._recalled = recalled

    @handles
    def recorded_recall(self, message: Recall) -> tuple[Memory, ...]:
        text = next((text for input, text in self._recalled.items() if input.startswith(message.query)), None)
        return tuple(Memory(**fields, long_term=True, updated_at=0) for fields in memories_in(text))


def disarm(
    agents: Iterable[Agent[Any]], recorded: Mapping[str, Mapping[str, ToolSpec]], plugged: bool
) -> tuple[Agents, set[str]]:
    """Today's agents with nothing that could call out, and the names of what is then known only as recorded.

    The hooks that follow a model or a tool are left out, since the recording holds what they gave.
    `plugged` says that a plug-in may give any agent tools.
    """
    opaque: set[str] = set()

    def changes(agent: Agent[Any]) -> dict[str, Any]:
        tools: list[Any] = [_disarmed(one, opaque) for one in agent.tools if isinstance(one, Tool)]
        tools += (one for one in agent.tools if isinstance(one, Agent))
        if plugged or any(isinstance(one, ToolSource) for one in agent.tools):
            opaque.add(agent.name)
        points = ("on_input", "before_model", "before_tool")
        hooks = [Hooks(**{point: hook}) for point in points for hook in agent.hooks.get(point, ())]
        return {"tools": tools, "hooks": hooks, "max_tokens": None, "max_cost": None}

    cast = recast(agents, changes)
    for agent in [agent for agent in cast.values() if agent.name in opaque]:
        own = {tool.name for tool in own_tools(agent, cast)}
        for spec in recorded.get(agent.name, {}).values():
            if spec.name not in own and spec.agent is None:
                agent.tools.append(Tool(handler=_never, **spec.model_dump(exclude={"agent", "handoff"})))
                opaque.add(spec.name)
    return cast, opaque


def _disarmed(tool: Tool, opaque: set[str]) -> Tool:
    stand_in = copy.copy(tool)
    stand_in.handler = _never
    if any(callable(rule) and accepts(rule, 2) for rule in (tool.approval, tool.authorize)):  # it could use deps
        stand_in.approval, stand_in.authorize = False, None
        opaque.add(tool.name)
    return stand_in


async def _never(*_: Any, **__: Any) -> None:
    raise AssertionError("a replay runs no tool")
