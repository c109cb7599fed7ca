"""Plans are stored as data, so a step's check is kept here and travels as a name."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import reduce
from typing import Any

from callboard_protocol.messages.tools import RunInfo
from callboard_protocol.plan import Plan, check_name

CheckFunction = Callable[[Any], Any]

NOT_EMPTY = "not_empty"
MAX_RUNS_REMEMBERED = 20_000


def not_empty(output: Any) -> bool:
    return output is not None and (output.strip() if isinstance(output, str) else output) not in ("", [], {})


class StepChecks:
    def __init__(self) -> None:
        self._of_agent: dict[str, dict[str, CheckFunction]] = {}
        self._of_run: OrderedDict[str, dict[str, CheckFunction]] = OrderedDict()

    def name_fixed(self, agent: str, plan: Plan) -> Plan:
        return _named(plan, self._of_agent.setdefault(agent, {}))

    def name_made(self, run: RunInfo, plan: Plan) -> Plan:
        kept: dict[str, CheckFunction] = {}
        plan = _named(plan, kept)
        if local := {name: check for name, check in kept.items() if _at_module_level(name) is not check}:
            self._of_run.setdefault(run.run_id, {}).update(local)
            if len(self._of_run) > MAX_RUNS_REMEMBERED:
                self._of_run.popitem(last=False)
        return plan

    def find(self, run: RunInfo, name: str) -> CheckFunction | None:
        if name == NOT_EMPTY:
            return not_empty
        kept = self._of_run.get(run.run_id) or self._of_agent.get(run.agent, {})
        return kept.get(name) or _at_module_level(name)


def _named(plan: Plan, kept: dict[str, CheckFunction]) -> Plan:
    steps = []
    for step in plan.steps:
        if callable(step.check):
            name = f"{check_name(step.check)}:{step.id}"
            kept[name] = step.check
            step = step.model_copy(update={"check": name})
        steps.append(step)
    return plan.model_copy(update={"steps": steps})


def _at_module_level(name: str) -> Any:
    """How a check from a planner function is found after a restart. Nothing is imported on a journal's word."""
    module, _, rest = name.partition(":")
    path = rest.partition(":")[0].split(".")
    return reduce(lambda holder, part: getattr(holder, part, None), path, sys.modules.get(module))
