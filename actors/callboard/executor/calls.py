"""Taking one call from proposed to settled: screen, check, hold or start, run, record."""

import contextlib
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol import wording
from callboard_protocol.chat import ToolSpec
from callboard_protocol.codec import digest, dumps
from callboard_protocol.commands import Resolve
from callboard_protocol.decide import Do, unanswered
from callboard_protocol.errors import Blocked, CallboardError, Failure
from callboard_protocol.messages.store import Blob, Post, ReadUnknown
from callboard_protocol.messages.tools import CheckCall, RunTool, ToolOutcome, Verdict
from callboard_protocol.state import CallState, RunState, StepState

from ..spec.agent import Agent
from . import children
from .effects import STORED
from .live import Live


async def make_call(live: Live, action: Do) -> None:
    run, step, call = action.run, action.step, action.call
    assert step is not None and call is not None and call.arguments is not None
    if step.spec.type == "agent":
        await children.delegate(live, run, step, call, call.name, call.arguments)
        return
    toolset = await live.toolset(step.agent)
    agent, spec, arguments = toolset.agent, toolset.by_name.get(call.name), call.arguments
    if outdated := _outdated(call, spec):
        live.record(run, step, outdated)
        return
    if not call.screened and "before_tool" in agent.hooks:
        arguments = await live.screen(agent, "before_tool", arguments, run, call.name)
        if not isinstance(arguments, dict):
            raise Blocked("the before_tool hook must give the arguments as a dict")
    check = CheckCall(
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
        live.record(
            run,
            step,
            ev.ToolResult(call_id=call.id, status="error", code=refusal.code, output=refusal.message),
        )
        return
    if call.name in live.inherited:  # it may have been resolved since we looked
        unknown = await live.host.ask("store", ReadUnknown(session_id=run.start.session_id))
        live.inherited = frozenset(one.tool for one in unknown if one.run_id not in live.family.runs)
    attempt = _Attempt(
        live, run, step, call, spec, verdict, arguments if verdict.arguments is None else verdict.arguments
    )
    if not attempt.is_held():
        await attempt.carry_out(agent)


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

    def __init__(
        self,
        live: Live,
        run: RunState,
        step: StepState,
        call: CallState,
        spec: ToolSpec,
        verdict: Verdict,
        arguments: dict[str, Any],
    ) -> None:
        self.live, self.run, self.step, self.call = live, run, step, call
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

    async def carry_out(self, agent: Agent[Any]) -> None:
        live, run, step, call, spec = self.live, self.run, self.step, self.call, self.spec
        if spec.agent is not None and not spec.handoff:
            await children.delegate(live, run, step, call, spec.agent, self.arguments)
            return
        if spec.agent is not None:
            self._record_start()
            handed = f"The {spec.agent} agent has the conversation now."
            live.record(run, step, ev.ToolResult(call_id=call.id, output=handed, handoff=spec.agent))
            return
        message = RunTool(
            run=live.info(run),
            agent=agent.name,
            call_id=call.id,
            key=call.key,
            name=call.name,
            arguments=self.arguments,
            source=self._source() if call.name == wording.READ_RESULT else None,
        )
        timeout = (step.spec.type == "tool" and step.spec.timeout) or spec.timeout
        outcome = await live.host.dispatch(live.host.system, message, spec, timeout, self._start, self._late)
        if outcome is not None and "after_tool" in agent.hooks and outcome.status in ("ok", "error"):
            outcome = await self._screened(agent, outcome)
        if outcome is not None and call.status == "started":
            live.record(run, step, self._fact(outcome))

    async def _start(self) -> bool:
        """With the permit in hand. A sibling's outcome may have become unknown while we waited for it."""
        if self.call.status != "proposed" or self.run.stopping or self.live.family.halt or self.live.host.draining:
            return False
        if self.is_held():
            return False
        self._record_start()
        await STORED
        return True

    def _record_start(self) -> None:
        call = self.call
        started = ev.ToolStarted(
            call_id=call.id, name=call.name, arguments=self.arguments, idempotent=self.spec.idempotent
        )
        self.live.record(self.run, self.step, started)

    def _source(self) -> tuple[str, int] | None:
        wanted = str(self.arguments.get("call_id"))
        earlier = self.live.family.calls.get(wanted)
        if earlier is not None:
            source = (earlier.run_id, earlier.result_seq) if earlier.run_id == self.run.id else None
        else:
            source = self.live.history_for(self.run).results.get(wanted)
        return source if source and source[1] else None

    async def _screened(self, agent: Agent[Any], outcome: ToolOutcome) -> ToolOutcome:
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

    def _fact(self, outcome: ToolOutcome) -> ev.Fact:
        call = self.call
        if outcome.status == "unknown":
            return unanswered(call, outcome.code or "unknown", str(outcome.output), retry=True)
        if outcome.status == "deferred":
            return ev.ToolDeferred(call_id=call.id, note=outcome.output)
        session_id = self.run.start.session_id
        self.live.ledger.blobs += (Blob(session_id=session_id, hash=f.ref.hash, data=f.data) for f in outcome.files)
        return ev.ToolResult(
            call_id=call.id,
            status=outcome.status,
            code=outcome.code,
            output=outcome.output,
            shown=wording.shown_of(outcome.output, self.spec.max_result_chars),
            files=tuple(file.ref for file in outcome.files),
            check=outcome.check,
            pins=outcome.pins,
        )

    def _late(self, outcome: ToolOutcome) -> None:
        """An abandoned tool has answered after all. The run may be anywhere by now, so this goes by mail."""
        if not self.spec.idempotent and outcome.status in ("ok", "error"):
            self.live.host.spawn(self._post_late(outcome))

    async def _post_late(self, outcome: ToolOutcome) -> None:
        host = self.live.host
        with contextlib.suppress(CallboardError):
            if "after_tool" in (agent := host.agent(self.step.agent)).hooks:
                outcome = await self._screened(agent, outcome)
            command = Resolve(
                call_id=self.call.id,
                output=outcome.output,
                failed=outcome.status == "error",
                late=True,
                by="the tool",
            )
            await host.ask("store", Post(run_id=self.run.id, command=command))
