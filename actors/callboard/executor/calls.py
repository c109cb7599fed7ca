"""Taking one call from proposed to settled: screen, check, hold or start, run, record."""

import contextlib
from collections.abc import Awaitable
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.base import trusted
from callboard_protocol.chat import FileRef, ToolSpec
from callboard_protocol.codec import digest, dumps
from callboard_protocol.commands import Resolve
from callboard_protocol.decide import Do, unanswered
from callboard_protocol.errors import Blocked, CallboardError, Failure
from callboard_protocol.messages.store import Blob, Post, ReadUnknown
from callboard_protocol.messages.tools import CheckCall, RunTool, ToolOutcome, Verdict
from callboard_protocol.state import CallState

from ..spec.agent import Agent
from . import children
from .effects import STORED
from .live import Live

_check_call, _run_tool = trusted(CheckCall), trusted(RunTool)
_started, _result = trusted(ev.ToolStarted), trusted(ev.ToolResult)


async def make_call(live: Live, action: Do) -> None:
    run, step, call = action.run, action.step, action.call
    assert step is not None and call is not None and call.arguments is not None
    if step.spec.type == "agent":
        await children.delegate(live, run, step, call, call.name, call.arguments)
        return
    toolset = live.toolsets.get(step.agent) or await live.toolset(step.agent)
    agent, spec, arguments = toolset.agent, toolset.by_name.get(call.name), call.arguments
    if (call.starts or call.hold) and (outdated := _outdated(call, spec)):
        live.record(run, step, outdated)
        return
    if not call.screened and "before_tool" in agent.hooks:
        arguments = await live.screen(agent, "before_tool", arguments, run, call.name)
        if not isinstance(arguments, dict):
            raise Blocked("the before_tool hook must give the arguments as a dict")
    info = live.info(run)
    check = _check_call(
        run=info,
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
        live.record(
            run,
            step,
            ev.ToolResult(call_id=call.id, status="error", code=refusal.code, output=refusal.message),
        )
        return
    if call.name in live.inherited:  # it may have been resolved since we looked
        unknown = await live.host.ask("store", ReadUnknown(session_id=run.start.session_id))
        live.inherited = frozenset(one.tool for one in unknown if one.run_id not in live.family.runs)
    if verdict.arguments is not None:
        arguments = verdict.arguments
    attempt = _Attempt(live, action, spec, verdict, arguments)
    if (
        verdict.needs_approval or live.inherited or live.family.root.start.rehearsal or live.family.unknown
    ) and attempt.is_held():
        return
    if spec.agent is not None:
        await attempt.involve(spec.agent)
        return
    message = _run_tool(
        run=info,
        agent=agent.name,
        call_id=call.id,
        key=call.key,
        name=call.name,
        arguments=arguments,
        source=attempt.source() if call.name == wording.READ_RESULT else None,
    )
    timeout = step.spec.timeout if step.spec.timeout and step.spec.type == "tool" else spec.timeout
    outcome = await live.host.dispatch(live.host.system, message, spec, timeout, attempt.start, attempt.late)
    if outcome is not None and "after_tool" in agent.hooks and outcome.status in ("ok", "error"):
        outcome = await attempt.screened(agent, outcome)
    if outcome is not None and call.status == "started":
        live.ledger.record(run, step, attempt.fact(outcome))


def _outdated(call: CallState, spec: ToolSpec | None) -> ev.Fact | None:
    """What to record instead of running a call that a deploy has overtaken."""
    assert call.arguments is not None
    if call.starts and spec is not None and not spec.idempotent:
        cause = "it was started, and the tool is no longer marked idempotent"
        return ev.ToolResult(
            call_id=call.id, status="unknown", code="tool_changed", output=wording.unknown_outcome(cause)
        )
    if call.hold is None or (spec is not None and _shape(spec) == call.hold.shape):
        return None
    if spec is None:
        return call.hold.model_copy(update={"reason": "tool_missing"})
    return call.hold.model_copy(update={"reason": "tool_changed", "shape": _shape(spec)})


def _shape(spec: ToolSpec) -> str:
    return digest(dumps(_undescribed(spec.parameters)))[:16]


def _undescribed(schema: Any) -> Any:
    """Rewording a description does not change what a call means."""
    if isinstance(schema, dict):
        prose = [key for key in ("description", "title") if isinstance(schema.get(key), str)]
        return {key: _undescribed(value) for key, value in sorted(schema.items()) if key not in prose}
    return [_undescribed(item) for item in schema] if isinstance(schema, list) else schema


class _Attempt:
    """A call that has passed its checks."""

    __slots__ = "arguments", "call", "live", "run", "spec", "step", "verdict"

    def __init__(self, live: Live, action: Do, spec: ToolSpec, verdict: Verdict, arguments: dict[str, Any]) -> None:
        assert action.step is not None and action.call is not None
        self.live, self.run, self.step, self.call = live, action.run, action.step, action.call
        self.spec, self.verdict, self.arguments = spec, verdict, arguments

    def is_held(self) -> bool:
        """Hold the call if it needs a person first."""
        live, call, spec = self.live, self.call, self.spec
        if call.approved:
            return False
        root = live.family.root
        risky = not spec.idempotent and spec.agent is None
        unknown = live.family.unknown
        reason: ev.HoldReason = "approval"
        if risky and (call.name in live.inherited or (unknown and any(c.name == call.name for c in unknown.values()))):
            reason = "unknown_outcome"
            if root.start.on_unknown == "fail":
                why = f"an earlier call to {call.name} has an unknown outcome, and nobody is there to approve another"
                live.record(root, None, ev.Stop(reason=Failure(code=reason, message=why)))
                if root is not self.run:
                    live.record(self.run, None, ev.Stop(reason=Failure(code=reason, message=why)))
                return True
        elif not self.verdict.needs_approval and not (risky and root.start.rehearsal):
            return False
        timeout = self.verdict.approval_timeout
        held = ev.ToolHeld(
            call_id=call.id,
            name=call.name,
            arguments=self.arguments,
            reason=reason,
            shape=_shape(spec),
            expires_at=None if timeout is None else live.ledger.now + timeout,
        )
        live.record(self.run, self.step, held)
        return True

    async def involve(self, agent: str) -> None:
        """Start a child run of the agent, or hand it the conversation."""
        live, run, step, call = self.live, self.run, self.step, self.call
        if not self.spec.handoff:
            await children.delegate(live, run, step, call, agent, self.arguments)
        elif self.start() is not None:
            handed = f"The {agent} agent has the conversation now."
            live.record(run, step, ev.ToolResult(call_id=call.id, output=handed, handoff=agent))

    def start(self) -> Awaitable[None] | None:
        """With the permit in hand. A sibling's outcome may have become unknown while we waited for it."""
        live, call = self.live, self.call
        if call.status != "proposed" or self.run.stopping or live.family.halt or live.host.draining:
            return None
        if live.family.unknown and self.is_held():
            return None
        started = _started(call_id=call.id, name=call.name, arguments=self.arguments, idempotent=self.spec.idempotent)
        live.ledger.record(self.run, self.step, started)
        return STORED

    def source(self) -> tuple[str, int] | None:
        wanted = str(self.arguments.get("call_id"))
        earlier = self.live.family.calls.get(wanted)
        if earlier is not None:
            source = (earlier.run_id, earlier.result_seq) if earlier.run_id == self.run.id else None
        else:
            source = self.live.history_for(self.run).results.get(wanted)
        return source if source and source[1] else None

    async def screened(self, agent: Agent[Any], outcome: ToolOutcome) -> ToolOutcome:
        """The tool has run, so a block withholds its result but does not call it a failure."""
        try:
            output = await self.live.screen(agent, "after_tool", outcome.output, self.run, self.call.name)
        except Blocked as blocked:
            withheld = f"[The tool ran, but its result was withheld: {blocked}]"
            return ToolOutcome(status=outcome.status, code=blocked.code, output=withheld)
        pins = outcome.pins
        if pins and isinstance(outcome.output, dict):  # a pinned field is pinned as the hook left it
            kept = output if isinstance(output, dict) else {}
            pins = {k: kept.get(k) if outcome.output.get(k) == v else v for k, v in pins.items()}
        return outcome.model_copy(update={"output": output, "pins": pins})

    def fact(self, outcome: ToolOutcome) -> ev.Fact:
        call = self.call
        if outcome.status == "unknown":
            return unanswered(call, outcome.code or "unknown", str(outcome.output), retry=True)
        if outcome.status == "deferred":
            return ev.ToolDeferred(call_id=call.id, note=outcome.output)
        files: tuple[FileRef, ...] = ()
        for file in outcome.files:
            files += (file.ref,)
            self.live.ledger.blobs.append(
                Blob(session_id=self.run.start.session_id, hash=file.ref.hash, data=file.data)
            )
        return _result(
            call_id=call.id,
            status=outcome.status,
            code=outcome.code,
            output=outcome.output,
            shown=wording.shown_of(outcome.output, self.spec.max_result_chars),
            files=files,
            check=outcome.check,
            pins=outcome.pins,
        )

    def late(self, outcome: ToolOutcome) -> None:
        """An abandoned tool has answered after all. The run may be anywhere by now, so this goes by mail."""
        if not self.spec.idempotent and outcome.status in ("ok", "error"):
            self.live.host.spawn(self._post_late(outcome))

    async def _post_late(self, outcome: ToolOutcome) -> None:
        host = self.live.host
        with contextlib.suppress(CallboardError):
            if "after_tool" in (agent := host.agent(self.step.agent)).hooks:
                outcome = await self.screened(agent, outcome)
            command = Resolve(
                call_id=self.call.id,
                output=outcome.output,
                failed=outcome.status == "error",
                late=True,
                by="the tool",
            )
            await host.ask("store", Post(run_id=self.run.id, command=command))
