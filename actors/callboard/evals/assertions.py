"""Holding one run against what its case expects. Each failure begins with the key that it is about."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from json import dumps as sorted_dumps
from typing import Any

from callboard_protocol.codec import as_text, dumps, json_in, plain
from callboard_protocol.plan import Check
from callboard_protocol.state import CallState, Family, RunState
from callboard_protocol.wording import READ_RESULT

from ..runtime import Result
from ..spec.usercode import accepts
from .cases import Expect, Spec, validator_of
from .values import fits, normal, same, typed

SHOWN = 300
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems"},
}


def shown(value: Any) -> str:
    text = dumps(plain(value))
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}…"


def calls_of(family: Family) -> list[CallState]:
    """Every call in the order in which it was proposed, a sub-agent's own right after the call to it."""
    by_run = defaultdict(list)
    for call in family.calls.values():
        by_run[call.run_id].append(call)

    def walk(run_id: str) -> Iterator[CallState]:
        for call in by_run.pop(run_id, ()):
            yield call
            yield from walk(call.child or "")

    return list(walk(family.root.id))


def was_made(call: CallState) -> bool:
    """Whether it ran or a stub answered it, as against being refused."""
    return bool(call.starts) or call.resolution is not None


def duplicates(calls: list[CallState]) -> list[CallState]:
    """Calls that had already succeeded with the same arguments. Trying again after an error is no duplicate."""
    done: set[str] = set()
    found = []
    for call in filter(was_made, calls):
        key = sorted_dumps([call.name, call.arguments], sort_keys=True)
        if key in done:
            found.append(call)
        elif call.status == "ok":
            done.add(key)
    return found


def unknown_tools(spec: Spec, known: Collection[str]) -> Iterator[str]:
    """A misspelt name would make some assertions pass, and a stub go unused."""
    expect = spec.expect
    named = {
        "tools": expect.tools,
        "only_tools": expect.only_tools or [],
        "forbidden_tools": expect.forbidden_tools,
        "order": expect.order,
        "calls": [call.tool for call in expect.calls],
        "stubs": list(spec.stubs),
        "approve": spec.approve,
    }
    for key, names in named.items():
        yield from (f"{key}: no agent has a tool {name!r}" for name in names if name not in known)


def on_ending(expect: Expect, result: Result[Any]) -> Iterator[str]:
    if result.status != expect.status:
        yield f"status: the run is {result.status}, not {expect.status}" + (
            f" ({result.error})" if result.error else ""
        )
    elif expect.error is not None and expect.error not in (result.error or ""):
        yield f"error: {shown(expect.error)} is not in {shown(result.error)}"
    elif result.check is None:
        if expect.check is not None:
            yield "check: the run has no check"
    elif result.check.passed != (expect.check is not False):
        yield f"check: it {'passed' if result.check.passed else f'failed: {result.check.reason}'}"


def on_answer(expect: Expect, output: Any) -> Iterator[str]:
    text = normal(as_text(output))
    if "equals" in expect.model_fields_set and not _equals(expect.equals, output):
        wanted = str(expect.equals) if isinstance(expect.equals, str) else typed(expect.equals)
        yield f"equals: the answer is {shown(output)}, not {shown(wanted)}"
    for part in expect.contains:
        if normal(part) not in text:
            yield f"contains: {shown(part)} is not in {shown(output)}"
    for part in expect.not_contains:
        if normal(part) in text:
            yield f"not_contains: {shown(part)} is in {shown(output)}"
    for pattern in expect.matches:
        if not re.search(pattern, text):
            yield f"matches: /{pattern}/ is not found in {shown(output)}"
    if expect.fits_schema:
        yield from _on_schema(expect.fits_schema, output)


def _equals(wanted: Any, output: Any) -> bool:
    if isinstance(wanted, str) and isinstance(output, str):
        return same(wanted.strip(), output.strip())
    return same(wanted, _as_json(output))


def _as_json(output: Any) -> Any:
    try:
        return json_in(output) if isinstance(output, str) else output
    except ValueError:
        return output


def _on_schema(schema: dict[str, Any], output: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    # JSON Schema applies `required` to objects only, so without a type any other answer would pass.
    schema = next(({"type": kind} for kind, keys in _KEYWORDS.items() if keys & schema.keys()), {}) | schema
    try:
        value = output if schema.get("type") == "string" else _as_json(output)
        if fault := next(validator_of(dumps(schema)).iter_errors(value), None):
            yield f"schema: at {fault.json_path}, {fault.message[-SHOWN:]}"
    except Unresolvable as error:
        yield f"schema: its $ref {error.ref} leads nowhere in it"


def on_calls(spec: Spec, family: Family) -> Iterator[str]:
    expect, proposed = spec.expect, calls_of(family)
    made = [call for call in proposed if was_made(call)]
    names = [call.name for call in made]
    tried = Counter(call.name for call in proposed)
    yield from (f"tools: {name} was not called (called: {shown(names)})" for name in expect.tools if name not in names)
    yield from (f"forbidden_tools: {name} was called" for name in expect.forbidden_tools if name in tried)
    if expect.only_tools is not None:
        yield from (f"only_tools: {name} was called" for name in tried if name not in (*expect.only_tools, READ_RESULT))
    remaining = iter(names)
    if not all(name in remaining for name in expect.order):
        yield f"order: the calls were {shown(names)}, which does not hold {shown(expect.order)} in that order"
    for wanted in expect.calls:
        given = [call.arguments or {} for call in made if call.name == wanted.tool]
        count = sum(fits(wanted.arguments, arguments) for arguments in given)
        if count != wanted.times if wanted.times is not None else not count:
            times = "at least 1" if wanted.times is None else wanted.times
            yield (
                f"calls: {count} calls to {wanted.tool} had {shown(typed(wanted.arguments))}, not {times} "
                f"(it was given: {shown(given)})"
            )
    if expect.max_duplicates is not None and len(repeated := duplicates(proposed)) > expect.max_duplicates:
        first = f"{repeated[0].name} {shown(repeated[0].arguments)}"
        yield f"max_duplicates: {len(repeated)} is over {expect.max_duplicates}; the first to be repeated is {first}"
    for name in dict.fromkeys(call.name for call in made if call.starts and call.approved is None):
        if name in spec.stubs:
            yield f"stubs: {name} ran, since a stub cannot answer an agent step of a plan"


def on_spending(expect: Expect, run: RunState, seconds: float) -> Iterator[str]:
    if expect.replans is not None and (replans := max(len(run.plans) - 1, 0)) != expect.replans:
        yield f"replans: there were {replans}, not {expect.replans}"
    spent = {
        "max_steps": run.model_calls,
        "max_tokens": run.input_tokens + run.output_tokens or None,
        "max_cost": run.cost,
        "max_seconds": seconds,
    }
    for key, amount in spent.items():
        if (limit := getattr(expect, key)) is None:
            continue
        if amount is None and run.model_calls:
            yield f"{key}: it cannot be checked, since the model reports no usage or has no known price"
        elif (amount or 0) > limit:
            yield f"{key}: {amount:g} is over {limit:g}"


async def on_function(name: str, function: Callable[..., Any], output: Any, result: Result[Any]) -> list[str]:
    """Unlike a check in production, this one's exception is shown: it is the user's own `assert`."""
    try:
        verdict = function(*(output, result)[: 1 + accepts(function, 2)])
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
    except (Exception, SystemExit) as error:
        return [f"function: {name} raised {type(error).__name__}: {str(error)[:SHOWN]}"]
    if isinstance(verdict, Check):
        return [] if verdict else [f"function: {name} refused it: {verdict.reason}"]
    # Any other truthy value may be a complaint, such as the text of what is wrong.
    return [] if verdict is True else [f"function: {name} returned {shown(verdict)}, not true, for {shown(output)}"]
