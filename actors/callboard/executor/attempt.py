"""A call that has passed its checks: holding it for a person, starting it, and recording what came of it."""

import asyncio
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
from callboard_protocol.messages.store import Blob, Post
from callboard_protocol.messages.tools import RunTool, ToolOutcome, Verdict
from callboard_protocol.plan import Check

from ..spec.agent import Agent
from . import children
from .effects import STORED, Work
from .live import Live

_started, _run_tool, _result = trusted(ev.ToolStarted), trusted(RunTool), trusted(ev.ToolResult)


class Attempt:
    __slots__ = "agent", "arguments", "call", "live", "run", "spec", "step", "verdict"

    def __init__(
        self, live: Live, action: Do, agent: Agent[Any], spec: ToolSpec, verdict: Verdict, arguments: dict[str, Any]
    ) -> None:
        assert action.step is not None and action.call is not None
        self.live, self.run, self.step, self.call = live, action.run, action.step, action.call
        self.agent, self.spec, self.verdict, self.arguments = agent, spec, verdict, arguments

    def is_held(self) -> bool:
        """Hold the call if it needs a person first."""
        live, call, spec, root = self.live, self.call, self.spec, self.live.family.root
        doubts = call.doubted or self.run.doubts or live.inherited or live.family.unknown
        if (
            call.approved
            or call.status != "proposed"
            or not (self.verdict.needs_approval or doubts or root.start.rehearsal)
        ):
            return False
        risky = not spec.idempotent and spec.agent is None
        unknown = {**live.inherited, **{one.id: one.name for one in live.family.unknown.values()}}
        after = next((call_id for call_id, name in unknown.items() if name == call.name), None)
        reason: ev.HoldReason = "approval"
        # A repeat that was proposed blindly stays blind, even if the first call's outcome has come in since.
        if risky and (after or call.doubted or call.name in self.run.doubts):
            reason = "unknown_outcome"
            if root.start.on_unknown == "fail":
                why = f"an earlier call to {call.name} has an unknown outcome, and nobody is there to approve another"
                for member in live.family.lineage(self.run):
                    live.record(member, None, ev.Stop(reason=Failure(code=reason, message=why)))
                return True
        elif not self.verdict.needs_approval and not (risky and root.start.rehearsal):
            return False
        timeout = self.verdict.approval_timeout
        held = ev.ToolHeld(
            call_id=call.id,
            name=call.name,
            arguments=self.arguments,
            reason=reason,
            shape=shape(spec),
            expires_at=None if timeout is None else live.ledger.now + timeout,
            after=after,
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

    def message(self) -> RunTool:
        call = self.call
        return _run_tool(
            run=self.live.info(self.run),
            agent=self.agent.name,
            call_id=call.id,
            key=call.key,
            name=call.name,
            arguments=self.arguments,
            source=self._source() if call.name == wording.READ_RESULT else None,
        )

    def _source(self) -> tuple[str, int] | None:
        wanted = str(self.arguments.get("call_id"))
        earlier = self.live.family.calls.get(wanted)
        if earlier is not None:
            source = (earlier.run_id, earlier.result_seq) if earlier.run_id == self.run.id else None
        else:
            source = self.live.history_for(self.run).results.get(wanted)
        return source if source and source[1] else None

    def settle(self, outcome: ToolOutcome) -> Work | None:
        if "after_tool" in self.agent.hooks and outcome.status in ("ok", "error"):
            return self._settle_screened(outcome)
        self._record(outcome)
        return None

    async def _settle_screened(self, outcome: ToolOutcome) -> None:
        try:
            self._record(await self._screened(outcome))
        except asyncio.CancelledError:
            self.late(outcome)
            raise

    async def _screened(self, outcome: ToolOutcome) -> ToolOutcome:
        """The tool has run, so a block withholds its result but does not call it a failure."""
        try:
            output = await self.live.screen(self.agent, "after_tool", outcome.output, self.run, self.call.name)
        except Blocked as blocked:
            withheld = f"[The tool ran, but its result was withheld: {blocked}]"
            return ToolOutcome(
                status=outcome.status,
                code=blocked.code,
                output=withheld,
                check=Check(passed=False, reason="it was withheld"),
            )
        pins = outcome.pins
        if pins and isinstance(outcome.output, dict):  # a pinned field is pinned as the hook left it
            kept = output if isinstance(output, dict) else {}
            pins = {k: kept.get(k) if outcome.output.get(k) == v else v for k, v in pins.items()}
        return outcome.model_copy(update={"output": output, "pins": pins})

    def _record(self, outcome: ToolOutcome) -> None:
        if self.call.status == "started":
            self.live.ledger.record(self.run, self.step, self._fact(outcome))

    def _fact(self, outcome: ToolOutcome) -> ev.Fact:
        call = self.call
        if outcome.status == "unknown":
            return unanswered(call, outcome.code or "unknown", str(outcome.output), retry=True)
        if outcome.status == "deferred":
            return ev.ToolDeferred(call_id=call.id, note=outcome.output)
        files: tuple[FileRef, ...] = ()
        if given := outcome.files:
            session_id = self.run.start.session_id
            files = tuple(file.ref for file in given)
            self.live.ledger.blobs += tuple(Blob(session_id=session_id, hash=f.ref.hash, data=f.data) for f in given)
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
            if "after_tool" in self.agent.hooks:
                outcome = await self._screened(outcome)
            command = Resolve(
                call_id=self.call.id,
                output=outcome.output,
                failed=outcome.status == "error",
                late=True,
            )
            await host.ask("store", Post(run_id=self.run.id, command=command))


def shape(spec: ToolSpec) -> str:
    return digest(dumps(_undescribed(spec.parameters)))[:16]


def _undescribed(schema: Any) -> Any:
    """Rewording a description does not change what a call means."""
    if isinstance(schema, dict):
        prose = [key for key in ("description", "title") if isinstance(schema.get(key), str)]
        return {key: _undescribed(value) for key, value in sorted(schema.items()) if key not in prose}
    return [_undescribed(item) for item in schema] if isinstance(schema, list) else schema
