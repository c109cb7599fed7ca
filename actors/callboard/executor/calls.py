"""Taking one call from proposed to settled: screen, check, hold or run, record."""

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.base import trusted
from callboard_protocol.chat import ToolSpec
from callboard_protocol.decide import Do, obey
from callboard_protocol.errors import Blocked, Failure
from callboard_protocol.messages.tools import CheckCall
from callboard_protocol.state import CallState

from . import children
from .attempt import Attempt, shape
from .effects import Work
from .live import Live

_check_call = trusted(CheckCall)


async def make_call(live: Live, action: Do) -> Work | None:
    run, step, call = action.run, action.step, action.call
    assert step is not None and call is not None and call.arguments is not None
    if step.spec.type == "agent":
        await children.delegate(live, run, step, call, call.name, call.arguments)
        return None
    toolset = live.toolsets.get(step.agent) or await live.toolset(step.agent)
    agent, spec, arguments = toolset.agent, toolset.by_name.get(call.name), call.arguments
    if (call.starts or call.hold) and (outdated := _outdated(call, spec)):
        live.record(run, step, outdated)
        return None
    if not call.screened and "before_tool" in agent.hooks:
        arguments = await live.screen(agent, "before_tool", arguments, run, call.name)
        if not isinstance(arguments, dict):
            raise Blocked("the before_tool hook must give the arguments as a dict")
    check = _check_call(
        run=live.info(run),
        agent=agent.name,
        call_id=call.id,
        key=call.key,
        name=call.name,
        arguments=arguments,
        approved=bool(call.approved or call.starts),
    )
    verdict = await live.host.ask("tools", check)
    if verdict.refusal is not None or spec is None:
        refusal = verdict.refusal or Failure(code="unknown_tool", message=f"There is no tool {call.name!r}.")
        refused = ev.ToolResult(call_id=call.id, status="error", code=refusal.code, output=refusal.message)
        live.record(run, step, refused)
        return None
    if live.inherited and step.spec.type == "tool":
        await live.refresh_session()
    if verdict.arguments is not None:
        arguments = verdict.arguments
    attempt = Attempt(live, action, agent, spec, verdict, arguments)
    if attempt.is_held():
        if verdict.answer is not None and call.status == "held":
            live.record_all(obey(live.family, run, verdict.answer, live.ledger.now))
        return None
    if spec.agent is not None:
        await attempt.involve(spec.agent)
        return None
    timeout = step.spec.timeout if step.spec.timeout and step.spec.type == "tool" else spec.timeout
    return live.host.dispatch(live.host.system, spec, timeout, attempt)


def _outdated(call: CallState, spec: ToolSpec | None) -> ev.Fact | None:
    """What to record instead of running a call that a deploy has overtaken."""
    assert call.arguments is not None
    if call.starts and spec is not None and not spec.idempotent:
        cause = "it was started, and the tool is no longer marked idempotent"
        return ev.ToolResult(
            call_id=call.id, status="unknown", code="tool_changed", output=wording.unknown_outcome(cause)
        )
    if call.hold is None or (spec is not None and shape(spec) == call.hold.shape):
        return None
    if spec is None:
        return call.hold.model_copy(update={"reason": "tool_missing"})
    return call.hold.model_copy(update={"reason": "tool_changed", "shape": shape(spec)})
