"""Limits on tokens and dollars. The most that a call can use is set aside before it, and settled after."""

import asyncio
import random
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import Usage
from callboard_protocol.decide.commands import BUDGET_SPENT
from callboard_protocol.errors import Failure, Invalid
from callboard_protocol.ids import new_id
from callboard_protocol.messages.budgets import Reserve, Settle
from callboard_protocol.state import RunState, StepState

from ..spec.agent import Agent
from .effects import in_task
from .live import Live

DEFAULT_OUTPUT_TOKENS = 4_096
"""A reply's limit under a budget, where the model has none of its own."""
MAX_WAIT = 1.0


class Reservation:
    def __init__(self, live: Live, step: StepState, tokens: int, output_tokens: int, cost: float | None) -> None:
        self.output_tokens = output_tokens
        self.key = new_id("call")
        self.tokens, self.cost = tokens + output_tokens, cost or 0.0
        """What will be charged: all of it, unless we learn better."""
        self._live, self._step = live, step

    def used(self, usage: Usage) -> None:
        if usage.input_tokens:
            self.tokens = usage.input_tokens + usage.output_tokens
            self.cost = self.cost if usage.cost is None else usage.cost

    def unused(self) -> None:
        self.tokens, self.cost = 0, 0.0

    def close(self) -> None:
        live = self._live
        _unreserve(live, self._step)
        if live.family.root.start.budget is not None:
            settle = Settle(root_id=live.lease.run_id, key=self.key, tokens=self.tokens, cost=self.cost)
            live.host.system.tell("store", settle)


def is_limited(live: Live, run: RunState) -> bool:
    for member in live.family.lineage(run):
        if member.limits.max_tokens or member.limits.max_cost or member.start.budget:
            return True
    return False


async def reserve(live: Live, run: RunState, step: StepState, agent: Agent[Any], tokens: int) -> Reservation | None:
    """Wait while only other calls' reservations are in the way. If the money is gone, halt and give None."""
    ceilings = [member.limits.max_tokens // 4 for member in live.family.lineage(run) if member.limits.max_tokens]
    default = max(1, min([DEFAULT_OUTPUT_TOKENS, *ceilings]))
    output_tokens = max(model.max_output_tokens or default for model in agent.models)
    cost = _worst_cost(agent, tokens, output_tokens)
    reservation = Reservation(live, step, tokens, output_tokens, cost)
    needs = {"max_tokens": reservation.tokens, "max_cost": cost}
    delay = 0.01
    while True:
        verdict, spent = _within_own_limits(live, run, needs)
        if verdict == "granted":
            live.reserved = {**live.reserved, step: (run, {name: need or 0 for name, need in needs.items()})}
            verdict = ""
            try:
                verdict, spent = await _within_budget(live, reservation, cost)
            finally:
                if verdict != "granted":
                    _unreserve(live, step)
        if verdict == "granted":
            return reservation
        if verdict == "unpriced":
            models = ", ".join(model.name for model in agent.models)
            raise Invalid(f"{spent} is in dollars, but no price is known for {models}; set price=", code="no_price")
        if verdict == "exhausted":
            need = f"{reservation.tokens} tokens" + (f" or ${cost:.4g}" if cost else "")
            message = f"{spent} cannot cover the next model call, which may take {need}; raise it to go on"
            live.record(live.family.root, None, ev.Halt(reason=Failure(code=BUDGET_SPENT, message=message)))
            return None
        await in_task(asyncio.sleep(delay * random.uniform(0.5, 1.5)))
        delay = min(2 * delay, MAX_WAIT)


def _unreserve(live: Live, step: StepState) -> None:
    live.reserved = {other: held for other, held in live.reserved.items() if other is not step}


def _worst_cost(agent: Agent[Any], tokens: int, output_tokens: int) -> float | None:
    # Writing to a prompt cache can cost more than plain input.
    cases = [Usage(input_tokens=tokens, output_tokens=output_tokens, cache_write_tokens=n) for n in (0, tokens)]
    costs = [model.cost_of(usage) for model in agent.models for usage in cases]
    return None if None in costs else max(cost or 0.0 for cost in costs)


def _within_own_limits(live: Live, run: RunState, needs: dict[str, float | None]) -> tuple[str, str]:
    verdict = "granted", ""
    for member in live.family.lineage(run):
        held = [amounts for holder, amounts in live.reserved.values() if member in live.family.lineage(holder)]
        spent = {"max_tokens": member.input_tokens + member.output_tokens, "max_cost": member.cost or 0}
        for name, needed in needs.items():
            if (limit := getattr(member.limits, name)) is None:
                continue
            which = f"{name}={limit:g} of run {member.id}"
            if needed is None:
                return "unpriced", which
            if spent[name] + needed > limit:
                return "exhausted", which
            if spent[name] + needed + sum(amounts[name] for amounts in held) > limit:
                verdict = "contended", which
    return verdict


async def _within_budget(live: Live, reservation: Reservation, cost: float | None) -> tuple[str, str]:
    name = live.family.root.start.budget
    if name is None:
        return "granted", ""
    message = Reserve(name=name, root_id=live.lease.run_id, key=reservation.key, tokens=reservation.tokens, cost=cost)
    return await live.host.ask("store", message), f"budget {name!r}"
