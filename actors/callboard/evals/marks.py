"""The events of a run that say what its agent did, in a form that two runs can be compared by.

A request's messages follow from the events before it, so runs with the same marks sent the same requests.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import Definition
from callboard_protocol.journal import Line

RUN = ("run", "")
Lane = tuple[str, str]
"""A part of a run whose marks come in one order, whatever the timing: the run itself, a step or a call."""


@dataclass(eq=False)
class Mark:
    run_id: str
    line: Line
    lane: Lane
    kind: str
    fields: dict[str, Any]
    """One that only one side has is not compared."""
    imposed: bool = False
    """A step's end that a clock or an `after_model` hook brought about, which a replay cannot."""
    matched: bool = False


def step_lane(step: str | None) -> Lane:
    # A drafting step's id holds a `seq`, which a pause or a progress report shifts.
    return RUN if step is None else ("step", "$plan" if step.startswith("$plan") else step)


def call_lane(call_id: str) -> Lane:
    step, planned, _ = call_id.partition("#")
    return step_lane(step) if planned else ("call", call_id)


class Marker:
    """Turns one run's events into marks, one at a time.

    Args:
        definitions: By hash. It must hold a request's by the time that the request is given.
        opaque: Tools and agents of which a replay knows only what was recorded.
    """

    def __init__(
        self, start: ev.RunStart, rehearsal: bool, definitions: Mapping[str, Definition], opaque: Collection[str]
    ) -> None:
        self._start, self._rehearsal = start, rehearsal
        self._definitions, self._opaque = definitions, opaque
        self._briefed: dict[str, str | None] = {}
        self._begun: set[str] = set()
        self._answered: set[str] = set()

    def mark(self, line: Line) -> Mark | None:
        found = self._describe(line.fact)
        if found is None:
            return None
        call_id = getattr(line.fact, "call_id", None)
        return Mark(self._start.run_id, line, call_lane(call_id) if call_id else step_lane(line.step), *found)

    def _describe(self, fact: ev.Fact) -> tuple[str, dict[str, Any]] | None:
        match fact:
            case ev.Briefing():
                self._briefed[fact.agent] = fact.instructions
            case ev.ModelRequest():
                return "summary request" if fact.summary else "model request", self._request(fact)
            case ev.ModelResponse() | ev.ModelFailed():
                return "model reply", {}
            case ev.ToolHeld() | ev.ToolStarted() if fact.call_id not in self._begun:
                self._begun.add(fact.call_id)
                return "tool call", {"tool": fact.name, "arguments": fact.arguments} | self._approval(fact)
            case ev.ToolResult() if fact.call_id not in self._answered:
                self._answered.add(fact.call_id)
                shown = {} if isinstance(fact, ev.ToolResolved) else {"characters shown": fact.shown}
                return "tool result", {"output": fact.output, "status": fact.status} | shown
            case ev.PlanPrompt():
                return "planning request", {} if self._start.agent in self._opaque else {"prompt": fact.prompt}
            case ev.PlanMade():
                return "plan", {"steps": _steps(fact)}
            case ev.ContextEdit():
                return "context edit", fact.model_dump(mode="json", include={"edits", "dropped", "summarise"})
            case ev.Feedback():
                return "refused answer", {"reason": fact.problem.message}
            case ev.Observation():
                return "step result", fact.model_dump(mode="json", include={"output", "check"})
            case ev.Transition(scope="step", previous="running"):
                return "step end", {"error": fact.reason and str(fact.reason), "status": fact.status}
            case ev.RunEnd():
                return "run end", fact.model_dump(mode="json")
        return None

    def _request(self, fact: ev.ModelRequest) -> dict[str, Any]:
        definition = self._definitions[fact.definition.partition(":")[0]]
        instructions = definition.instructions
        fields: dict[str, Any] = {
            "instructions": self._briefed.get(definition.agent) if instructions is None else instructions,
            "tools": sorted(tool.name for tool in definition.tools),
        }
        for tool in definition.tools:
            fields[f"description of {tool.name}"] = tool.description
            fields[f"parameters of {tool.name}"] = tool.parameters
        return fields | {
            "output schema": definition.output_schema,
            "messages": fact.messages,
            "model": definition.model,
        }

    def _approval(self, fact: ev.ToolHeld | ev.ToolStarted) -> dict[str, bool]:
        held = isinstance(fact, ev.ToolHeld)
        if fact.name in self._opaque or (
            isinstance(fact, ev.ToolHeld) and (self._rehearsal or fact.reason != "approval")
        ):
            return {}
        return {"needs approval": held}


def _steps(made: ev.PlanMade) -> list[dict[str, Any]]:
    """A check's name begins with its module's, which depends on how the program was started."""
    steps = [step.model_dump(mode="json", exclude_defaults=True) for step in made.plan.steps]
    return [step | {"check": step["check"].split(":", 1)[-1]} if "check" in step else step for step in steps]
