"""A run's events as lines for a person: the same whether it is live or long over."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from callboard_protocol.codec import as_text
from callboard_protocol.events import Event
from callboard_protocol.plan import ANSWER

from ..runtime import Result, Run, Runtime
from .common import one_line, say

WIDTH = 120
Line = tuple[str, str | None]
"""Text and its colour."""

GOOD, BAD, NOTABLE, PLAN = "green", "red", "yellow", "cyan"
ENDINGS = {"completed": GOOD, "failed": BAD}


@dataclass
class Thread:
    """How far one run's story has been told."""

    run: Run[Any]
    path: str = ""
    """The steps or calls that lead here from the root, which tell parallel children apart."""
    seq: int = 0
    agent: str = ""
    plain: bool = False
    tools: dict[str, str] = field(default_factory=dict)
    children: dict[str, "Thread"] = field(default_factory=dict)
    """By the id of the call that started each."""


class Story:
    """Prints a run, and its children. With `full`, it leaves out no event and shortens no text."""

    def __init__(self, runtime: Runtime, run: Run[Any], *, full: bool = False, err: bool = False) -> None:
        self._runtime, self._root = runtime, Thread(run)
        self._full, self._err = full, err
        self._began: float | None = None
        self._threads = {run.id: self._root}
        self._followers: list[asyncio.Task[None]] | None = None

    async def tell(self) -> None:
        """Print what is stored so far."""
        await self._read(self._root, wait=False)

    async def follow(self) -> Result[Any]:
        """Print events as they are stored, until the run ends or pauses."""
        followers = self._followers = [asyncio.create_task(self._read(self._root, wait=True))]
        try:
            result = await self._root.run.result()
        finally:
            self._followers = None
            for follower in followers:
                follower.cancel()
            # A reader that failed, as on a closed pipe, fails again below.
            await asyncio.gather(*followers, return_exceptions=True)
        for thread in reversed(list(self._threads.values())):
            await self._read(thread, wait=False)
        return result

    async def _read(self, thread: Thread, wait: bool) -> None:
        async for event in thread.run.events(after=thread.seq, wait=wait):
            call_id = event.payload.get("call_id", "")
            if event.type == "tool_result" and call_id in thread.children:
                await self._read(thread.children[call_id], wait=False)  # a child ends before its result is shown
            if event.seq is None or event.seq <= thread.seq:
                continue
            thread.seq = event.seq
            self._print(thread, event)
            if event.type == "tool_call" and (child_id := event.payload.get("child")):
                path = f"{thread.path}{call_id if thread.plain else event.step} > "
                child = Thread(Run(self._runtime.engine, child_id), path)
                child = thread.children[call_id] = self._threads.setdefault(child_id, child)
                if self._followers is None:
                    await self._read(child, wait=False)
                else:
                    self._followers.append(asyncio.create_task(self._read(child, wait=True)))

    def _print(self, thread: Thread, event: Event) -> None:
        self._began = self._began or event.timestamp
        lines = list(self._describe(thread, event))
        if self._full and not lines:
            lines = [(f"{event.type} {self._clip(event.payload)}", "bright_black")]
        margin = f"{event.timestamp - self._began:7.2f}s " + (f"#{event.seq:<4}" if self._full else "")
        step = "" if event.step is None or (thread.plain and event.step == ANSWER) else f"{event.step}: "
        for text, colour in lines:
            indent = " " * (2 * bool(thread.path) + len(text) - len(text.lstrip()))
            say(f"{margin} {indent}{one_line(thread.path + step + text)}", err=self._err, fg=colour)
            margin = " " * len(margin)

    def _describe(self, thread: Thread, event: Event) -> Iterator[Line]:
        facts, clip = event.payload, self._clip
        by = f" by {facts['by']}" if facts.get("by") else ""
        if "name" in facts:
            thread.tools[facts["call_id"]] = facts["name"]
        tool = thread.tools.get(facts.get("call_id", ""), facts.get("call_id"))
        match event.type:
            case "run_start":
                thread.agent = facts["agent"]
                yield f"{thread.agent} starts {event.run_id}: {clip(facts['input'])}", None
            case "plan":
                thread.plain = facts["plain"]
                yield from () if thread.plain else self._plan(facts)
            case "llm_request":
                yield ("asking the model for a summary" if facts["summary"] else "asking the model"), "bright_black"
            case "llm_response" if facts["reply"]["text"]:
                yield f"the model says: {clip(facts['reply']['text'])}", None
            case "tool_call":
                yield f"calling {tool} {clip(facts['arguments'])}", None
            case "tool_result" | "tool_resolved":
                verb = {"ok": "gave", "error": "failed", "unknown": "has an unknown outcome"}[facts["status"]]
                outside = " (late)" if facts.get("late") else f" (resolved{by})" * (event.type == "tool_resolved")
                yield f"{tool} {verb}{outside}: {clip(facts['output'])}", None if facts["status"] == "ok" else BAD
            case "tool_progress":
                yield f"{tool} reports {clip(facts['progress'])}", None
            case "tool_held":
                yield f"{tool} {clip(facts['arguments'])} is held ({facts['reason']})", NOTABLE
            case "tool_deferred" | "tool_retry":
                yield f"{tool} {'will answer later' if event.type == 'tool_deferred' else 'is tried again'}", NOTABLE
            case "decision":
                yield f"{tool} is {'approved' if facts['approved'] else 'rejected'}{by}", NOTABLE
            case "llm_error" | "step_error" | "feedback" | "halt" | "stop":
                cause = facts.get("error") or facts.get("problem") or facts["reason"]
                yield f"{event.type.replace('_', ' ')}{by}: {clip(cause['message'])}", BAD
            case "context_edit":
                yield "the context is compacted", NOTABLE
            case "resumed" | "retried" | "recovered":
                yield f"{event.type}{by}", NOTABLE
            case "state_transition" if facts["status"] in ("paused", "skipped"):
                yield facts["status"], NOTABLE
            case "run_end":
                yield f"{thread.agent} {facts['status']}", ENDINGS.get(facts["status"], NOTABLE)
        if (check := facts.get("check")) and not check["passed"]:
            yield f"failed its check: {clip(check['reason'])}", BAD

    def _plan(self, facts: dict[str, Any]) -> Iterator[Line]:
        yield f"plan v{facts['version']}: {self._clip(facts['plan']['goal'] or 'no stated goal')}", PLAN
        if facts["reason"]:
            yield f"  because {self._clip(facts['reason']['message'])}", PLAN
        changes = {step_id: change for change, ids in (facts["changes"] or {}).items() for step_id in ids}
        for step in facts["plan"]["steps"]:
            change = f" ({changes.pop(step['id'])})" if step["id"] in changes else ""
            after = f", after {self._clip(', '.join(step['dependencies']))}" if step["dependencies"] else ""
            kind = f"{step['type']} {step['tool'] or step['agent'] or ''}".strip()
            yield f"  - {step['id']}{change}: {kind}{after}", PLAN
        for step_id, change in changes.items():
            yield f"  - {step_id} ({change})", PLAN

    def _clip(self, value: Any) -> str:
        text = as_text(value)
        return text if self._full or len(text) <= WIDTH else f"{text[:WIDTH]}... ({len(text):,} characters)"
