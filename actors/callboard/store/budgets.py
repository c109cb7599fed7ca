"""Named budgets. What is spent plus what is reserved never passes a limit."""

from callboard_protocol.commands import Control
from callboard_protocol.errors import NotFound
from callboard_protocol.messages.budgets import Budget, Reserve, SetBudget, Settle

from .database import Job, Sql
from .inbox import deliver


def read(name: str) -> Job[Budget]:
    found = yield Sql("SELECT name, max_tokens, max_cost, tokens, cost FROM budgets WHERE name = ?", (name,))
    if not found:
        raise NotFound(f"there is no budget {name!r}; create it with runtime.set_budget")
    return Budget(**dict(zip(Budget.model_fields, found[0], strict=True)))


def set_limits(message: SetBudget, now: float) -> Job[None]:
    yield Sql(
        "INSERT INTO budgets (name, max_tokens, max_cost) VALUES (?, ?, ?) ON CONFLICT (name)"
        " DO UPDATE SET max_tokens = excluded.max_tokens, max_cost = excluded.max_cost",
        (message.name, message.max_tokens, message.max_cost),
    )
    waiters = yield Sql("DELETE FROM budget_waiters WHERE budget = ? RETURNING root_id", (message.name,))
    yield from deliver([(root_id, root_id, Control(type="wake")) for (root_id,) in waiters], now)


def reserve(message: Reserve) -> Job[str]:
    budget = yield from read(message.name)
    if budget.max_cost is not None and message.cost is None:
        return "unpriced"
    cost = message.cost or 0.0

    def fits(more_tokens: int, more_cost: float) -> bool:
        return (budget.max_tokens is None or budget.tokens + more_tokens <= budget.max_tokens) and (
            budget.max_cost is None or budget.cost + more_cost <= budget.max_cost
        )

    if not fits(message.tokens, cost):
        yield Sql("INSERT INTO budget_waiters VALUES (?, ?) ON CONFLICT DO NOTHING", (budget.name, message.root_id))
        return "exhausted"
    [(held_tokens, held_cost)] = yield Sql(
        "SELECT coalesce(sum(tokens), 0), coalesce(sum(cost), 0) FROM reservations WHERE budget = ?",
        (budget.name,),
    )
    if not fits(int(held_tokens) + message.tokens, held_cost + cost):
        return "contended"
    yield Sql(
        "INSERT INTO reservations VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (message.root_id, message.key, budget.name, message.tokens, cost),
    )
    return "granted"


def settle(message: Settle) -> Job[None]:
    settled = yield Sql(
        "DELETE FROM reservations WHERE root_id = ? AND key = coalesce(?, key) RETURNING budget, tokens, cost",
        (message.root_id, message.key),
    )
    for name, tokens, cost in settled:
        used = (tokens, cost) if message.key is None else (message.tokens, message.cost)
        yield Sql("UPDATE budgets SET tokens = tokens + ?, cost = cost + ? WHERE name = ?", (*used, name))
