"""What an agent is told once a run: instructions from a function, and recalled memories."""

from typing import Any

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.codec import as_text, plain
from callboard_protocol.messages.memory import Recall, Scope
from callboard_protocol.state import RunState

from ..spec import usercode
from ..spec.agent import Agent
from ..spec.hooks import RunContext
from .effects import in_task
from .live import Live

QUERY_CHARS = 2_000
PREFERENCES = 10


async def brief(live: Live, run: RunState, agent: Agent[Any]) -> None:
    recalls = agent.memory and not run.plans
    if agent.name in run.briefings or not (recalls or callable(agent.instructions)):
        return
    instructions = recalled = None
    if callable(agent.instructions):
        context = RunContext.of(live.info(run))
        made = await in_task(usercode.call("the instructions function", agent.instructions, context))
        instructions = "" if made is None else as_text(plain(made))
    if recalls:
        scope = Scope(user_id=run.start.user_id, session_id=run.start.session_id)
        found = await live.host.ask(
            "memory", Recall(scope=scope, query=as_text(run.start.input)[:QUERY_CHARS], preferences=PREFERENCES)
        )
        recalled = wording.recalled([one.model_dump(include={"id", "kind", "text"}) for one in found])
    live.record(run, None, ev.Briefing(agent=agent.name, instructions=instructions, recalled=recalled))
