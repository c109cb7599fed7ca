"""Starting a child run. It is stored in the same commit as the call that it answers, so neither is ever lost."""

from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.decide import move, retry
from callboard_protocol.errors import Invalid
from callboard_protocol.fold.steps import files_of
from callboard_protocol.ids import new_id
from callboard_protocol.state import CallState, RunState, StepState

from ..spec import hooks
from .effects import in_task
from .live import Live

MAX_DEPTH = 8
MAX_FAMILY = 10_000


async def delegate(
    live: Live, run: RunState, step: StepState, call: CallState, name: str, arguments: dict[str, Any]
) -> None:
    agent, family = live.host.agent(name), live.family
    if run.depth >= MAX_DEPTH:
        raise Invalid(f"agents may be nested at most {MAX_DEPTH} deep", code="max_depth")
    if len(family.runs) >= MAX_FAMILY:
        raise Invalid(f"a run may have at most {MAX_FAMILY} descendants", code="max_children")
    child = family.runs.get(call.child or "")
    if child is not None and child.status == "cancelled":
        raise Invalid(f"its child run {child.id} was cancelled", code="child_cancelled")
    child_id, task = child.id if child else new_id("run"), arguments["input"]
    if child is None and "on_input" in agent.hooks:
        context = hooks.RunContext.of(live.info(run).model_copy(update={"run_id": child_id, "agent": name}))
        task = await in_task(hooks.screen("on_input", agent.hooks["on_input"], task, context))
    live.record(run, step, ev.ToolStarted(call_id=call.id, name=call.name, arguments={"input": task}, child=child_id))
    if child is None:
        start = ev.RunStart(
            run_id=child_id,
            session_id=run.start.session_id,
            agent=name,
            input=task,
            files=files_of(run, step) if step.spec.type == "agent" else (),
            user_id=run.start.user_id,
            context=run.start.context,
            stream=run.start.stream,
            limits=agent.limits,
            parent_id=run.id,
            parent_step=step.id,
        )
        child = live.ledger.begin_child(start)
    elif child.status == "failed":  # starting afresh would repeat, blindly, what it has already done
        live.record_all(retry(child))
    if child.status == "queued":
        live.record_all([move(child, None, "run", "running")])
