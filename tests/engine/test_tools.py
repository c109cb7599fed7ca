"""The tool pipeline: exists, validate, authorise, inject context, run, normalise."""

import asyncio
import contextlib
import contextvars
import datetime
import enum
import functools
import json
import sys
import threading
from typing import Annotated, Literal

import httpx
import pytest
from pydantic import BaseModel, Field

from callboard import Agent, Invalid, Runtime, Tool, ToolContext, ToolError, tool
from callboard.testing import call
from tests.support import Gate, agent_with, of_type, raw_call, requests_of, results_seen, run_once, until


async def outcome_of(given, arguments="", **options):
    """What the model reads after one call."""
    made = given if isinstance(given, Tool) else tool(given, name="subject", **options)
    agent = agent_with(raw_call(made.name, arguments), "done", tools=[made])
    assert (await run_once(agent)).output == "done"
    return results_seen(agent)[0]


def test_the_schema_comes_from_hints_and_docstring():
    @tool(examples=[{"city": "Oslo"}])
    def forecast(ctx: ToolContext[int], city: str, days: Annotated[int, Field(le=7)] = 1, schema: str = "") -> str:
        """Weather for a city.

        Args:
            city: Its English name.

        Examples:
            forecast(city="Paris")
        """
        return city

    assert forecast.parameters["required"] == ["city"]
    assert forecast.parameters["properties"] == {
        "city": {"type": "string", "description": "Its English name."},
        "days": {"type": "integer", "default": 1, "maximum": 7},
        "schema": {"type": "string", "default": ""},
    }
    assert forecast.spec.description.startswith("Weather for a city.")
    assert 'forecast(city="Paris")' in forecast.spec.description
    assert '{"city":"Oslo"}' in forecast.spec.description
    assert forecast(None, "Rome") == "Rome"


async def test_string_annotations_partials_and_callable_objects_work():
    class Point(BaseModel):
        x: int

    def place(point: "Point", ctx: "ToolContext[Nowhere]", scale: int = Field(2, description="Zoom.")):  # noqa: F821
        return point.x * scale

    class Doubler:
        async def __call__(self, n: int):
            return 2 * n

    assert await outcome_of(tool(place), '{"point": {"x": 2}}') == "4"
    assert await outcome_of(Doubler(), '{"n": 4}') == "8"
    assert await outcome_of(functools.partial(lambda base, n: base + n, 1), '{"n": 4}') == "5"
    assert await outcome_of(lambda n: Doubler()(n), '{"n": 5}') == "10"


def generator():
    yield


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: tool(lambda *rest: 1), "by keyword"),
        (lambda: tool(generator), "generator"),
        (lambda: tool(lambda: 1, timeout=0), "timeout"),
        (lambda: tool(lambda: 1, name="\0"), "name"),
        (lambda: Agent("a", tools=["search"]), "not a tool"),
        (lambda: Runtime([Agent("a", tools=[lambda: 1, lambda: 2])], store=":memory:"), "two tools named"),
        (lambda: Runtime([Agent("a"), Agent("a")], store=":memory:"), "two different agents"),
        (lambda: Tool(name="t", parameters={"type": "array"}, handler=print), "object"),
        (
            lambda: Runtime(
                [Agent("a", tools=[Tool(name="t", parameters={"required": 1}, handler=print)])], store=":memory:"
            ),
            "no JSON Schema",
        ),
    ],
)
def test_a_bad_definition_is_refused_by_name(define, cause):
    with pytest.raises(Invalid, match=cause):
        define()


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}", '"{}"', '""', "[]"])
async def test_no_arguments_however_spelt(arguments):
    assert await outcome_of(lambda: "ran", arguments) == "ran"


class Size(enum.IntEnum):
    BIG = 2


class Line(BaseModel):
    count: int
    code: str
    gift: bool = False


def order(lines: list[Line], size: Size = Size.BIG, pick: Literal[1, 2] = 1, day: datetime.date | None = None):
    return [lines[0].count, lines[0].code, lines[0].gift, size, pick, day]


async def raw_order(arguments):
    line = arguments["lines"][0]
    return [line["count"], line["code"], line.get("gift", False), 2, arguments.get("pick", 1), arguments.get("day")]


BOTH_KINDS = [tool(order), Tool(name="order", parameters=tool(order).parameters, handler=raw_order)]


@pytest.mark.parametrize("subject", BOTH_KINDS, ids=["function", "schema"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"lines": [{"count": 3, "code": "7"}]},
        json.dumps({"lines": [{"count": 3, "code": "7"}]}),
        {"lines": [{"count": "3", "code": 7, "gift": "false"}], "size": "2", "pick": "1"},
        {"lines": '[{"count": 3.0, "code": "7"}]', "pick": None, "day": None},
        {"lines": ['{"count": " 3 ", "code": "7", "gift": "False"}']},
    ],
)
async def test_arguments_are_read_wherever_the_schema_leaves_one_meaning(subject, arguments):
    assert await outcome_of(subject, json.dumps(arguments)) == '[3,"7",false,2,1,null]'


@pytest.mark.parametrize("subject", BOTH_KINDS, ids=["function", "schema"])
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ('{"lines": [{"count": "three", "code": "a"}]}', "lines.0.count"),
        ('{"lines": [{"count": 2.5, "code": "a"}]}', "lines.0.count"),
        ('{"lines": [{"count": true, "code": "a"}]}', "lines.0.count"),
        ('{"lines": [{"count": 1, "code": "a"}], "colour": 1}', "colour"),
        ("{}", "lines"),
        ('{"lines": [', "JSON"),
        ("[1]", "JSON object"),
        ('{"lines": NaN}', "lines"),
        *(('{"lines": ' + "[" * depth + "]" * depth + "}", "nested at most 64") for depth in (64, 300, 50_000)),
    ],
    ids=lambda value: value[:40],
)
async def test_bad_arguments_never_reach_the_tool_and_the_field_is_named(subject, arguments, named):
    text = await outcome_of(subject, arguments)
    assert text.startswith("Error") and named in text


async def test_text_that_looks_like_a_number_stays_text_where_text_is_allowed():
    def subject(a: str, b: int | str, big: int):
        return [a, b, big]

    assert await outcome_of(subject, f'{{"a": "007", "b": "3", "big": "{2**70}"}}') == f'["007","3",{2**70}]'


async def test_an_unknown_tool_gets_the_list():
    agent = agent_with(call("ordre"), "done", tools=[order])
    await run_once(agent)
    assert "'ordre'" in results_seen(agent)[0] and "order." in results_seen(agent)[0]


class Hostile:
    def __str__(self):
        raise RuntimeError


LOOP = []
LOOP += [LOOP, LOOP]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("a\0b", "a\0b"),
        ("a\ud800b", "a\ufffdb"),
        ("", ""),
        (None, "null"),
        ({"n": 2**70, 1: float("nan")}, '{"n":1180591620717411303424,"1":"NaN"}'),
        (datetime.date(2027, 1, 2), "2027-01-02"),
        ({"raw": b"\xff"}, '{"raw":"/w=="}'),
        (Line(count=1, code="x"), '{"count":1,"code":"x","gift":false}'),
        (Hostile(), "[unreadable Hostile]"),
        (LOOP, '["[circular reference]","[circular reference]"]'),
    ],
    ids=range(10),
)
async def test_awkward_results_are_stored_and_sent(value, text, store):
    agent = agent_with(call("get"), "done", tools=[tool(lambda: value, name="get")])
    async with Runtime([agent], store=store) as runtime:
        await runtime.run(agent, value, session_id="chat", context=value)
        assert results_seen(agent) == [text]
        assert (await runtime.messages("chat"))[2].content == text


async def test_bytes_become_a_file():
    assert "application/octet-stream, 3 bytes" in await outcome_of(lambda: b"\0\1\xff")


async def test_a_huge_result_is_cut_for_the_model_and_whole_in_the_journal(store):
    huge = "x" * 50_000_000 + "needle"
    script = [raw_call("get", id="big"), call("read_result", call_id="big", search="needle"), "done"]
    agent = agent_with(*script, tools=[tool(lambda: huge, name="get")])
    async with Runtime([agent], store=store) as runtime:
        run = await runtime.start(agent, "go")
        await run.result()
        assert (await of_type(run, "tool_result"))[0].payload["output"] == huge
    cut, found = results_seen(agent)
    assert len(cut) < 51_000 and "[cut: 49950006 more characters" in cut
    assert found.startswith("[at 50000000]") and found.endswith("needle")
    assert [[spec.name for spec in request.tools] for request in requests_of(agent)[:2]] == [
        ["get"],
        ["get", "read_result"],
    ]


def raising(error, sync):
    def blocking():
        raise error

    async def waiting():
        raise error

    return blocking if sync else waiting


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("error", [ValueError("password=hunter2"), SystemExit("hunter2"), GeneratorExit("hunter2")])
async def test_the_model_sees_only_the_type_of_an_exception(error, sync, caplog):
    assert await outcome_of(raising(error, sync)) == f"Error: The tool raised {type(error).__name__}."
    assert "Traceback" in caplog.text


async def test_a_tool_error_is_read_in_full_and_spares_its_siblings():
    tools = [tool(raising(ToolError("no such city"), False), name="bad"), tool(lambda: "fine", name="good")]
    agent = agent_with([call("bad"), call("good")], "done", tools=tools)
    await run_once(agent)
    assert results_seen(agent) == ["Error: no such city", "fine"]


async def test_sys_exit_in_a_tool_stops_nothing():
    assert "SystemExit" in await outcome_of(lambda: sys.exit(3))


def wrapped_timeout():
    error = RuntimeError()
    error.__cause__ = TimeoutError()
    return error


NO_ANSWER = [
    TimeoutError(),
    ConnectionResetError(),
    httpx.ReadError(""),
    asyncio.CancelledError(),
    ExceptionGroup("", [httpx.ReadTimeout("")]),
    wrapped_timeout(),
    httpx.HTTPStatusError("", request=None, response=httpx.Response(504)),
]


@pytest.mark.parametrize("error", NO_ANSWER, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("idempotent", [True, False])
async def test_only_idempotent_tools_are_retried_once_under_the_same_key(error, idempotent):
    keys = []

    async def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        raise error

    text = await outcome_of(flaky, idempotent=idempotent)
    assert (len(keys), len(set(keys))) == (2 if idempotent else 1, 1)
    assert ("unknown" in text) is not idempotent


async def test_a_definite_failure_is_not_retried():
    runs = []
    await outcome_of(lambda: runs.append(1) or 1 / 0, idempotent=True)
    assert len(runs) == 1


async def test_time_spent_queueing_is_no_timeout():
    inside = []

    @tool(timeout=0.5, max_concurrency=1)
    async def slow() -> int:
        inside.append(1)
        await asyncio.sleep(0.05)
        return len(inside) * inside.pop()

    agent = agent_with([call("slow")] * 14, "done", tools=[slow])
    await run_once(agent)
    assert results_seen(agent) == ["1"] * 14


async def test_a_tool_that_swallows_cancellation_is_abandoned_and_keeps_its_permit():
    gate = Gate()

    @tool(timeout=0.05, max_concurrency=1)
    async def stubborn() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await gate()
        await gate()
        return "at last"

    agent = agent_with(call("stubborn"), "done", tools=[stubborn])
    async with Runtime([agent], store=":memory:") as runtime:
        first = await runtime.start(agent, "go")
        assert [call.name for call in (await first.result()).unknown] == ["stubborn"]
        second = await runtime.start(agent, "go")
        await until(lambda: of_type(second, "llm_response"))
        assert not await of_type(second, "tool_call")
        gate.open()
        await second.result()
        assert results_seen(agent) == ["at last"]
        await until(lambda: of_type(first, "tool_resolved"))
        assert (await first.result()).unknown == []


async def test_a_blocked_thread_stalls_nothing_else():
    release = threading.Event()
    stuck = agent_with([call("wait")] * 64, "done", tools=[tool(lambda: release.wait(60), name="wait")])
    other = agent_with(call("quick"), "done", tools=[tool(lambda: "ran", name="quick")], name="other")
    async with Runtime([stuck, other], store=":memory:") as runtime:
        run = await runtime.start(stuck, "go")
        await until(lambda: of_type(run, "tool_call"))
        assert (await runtime.run(other, "go")).output == "done"
        release.set()
        await run.result()
    assert results_seen(stuck) == ["true"] * 64


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        (lambda arguments, ctx: ctx.user_id == "ann" and arguments["amount"] == 5, True),
        (lambda arguments: arguments["amount"] > 5, False),
        (lambda arguments: 1 / 0, False),
    ],
)
async def test_authorize_sees_validated_arguments_and_fails_closed(rule, allowed):
    @tool(authorize=rule)
    def pay(amount: int):
        return "paid"

    agent = agent_with(call("pay", amount="5"), "done", tools=[pay])
    await run_once(agent, user_id="ann")
    assert ("paid" if allowed else "denied") in results_seen(agent)[0]


REQUEST = contextvars.ContextVar("request", default="none")


async def test_context_variables_reach_each_runs_own_tools_even_after_queueing_and_pausing():
    async def waiting():
        return REQUEST.get()

    blocking = tool(lambda: REQUEST.get(), name="blocking", approval=True)
    agent = agent_with(
        [call("waiting"), call("blocking")],
        lambda request: [message.content for message in request.messages[-2:]],
        tools=[waiting, blocking],
    )
    async with Runtime([agent], store=":memory:", max_runs=1) as runtime:
        runs = []
        for name in "abc":
            REQUEST.set(name)
            runs.append(await runtime.start(agent, "go"))
        REQUEST.set("the approver")
        for name, run in zip("abc", runs, strict=True):
            await run.approve((await run.result()).pending[0].id)
            assert json.loads((await run.result()).output) == [name, name]


async def test_tools_get_their_run_and_copies_of_its_context():
    def peek(ctx: ToolContext, items: list[int]):
        ctx.context["seen"].append(1)
        items.append(0)
        return [ctx.run_id, ctx.session_id, ctx.user_id, ctx.call_id, ctx.context, ctx.deps]

    turns = [raw_call("peek", '{"items": []}', id) for id in ("c1", "c2")]
    agent = agent_with(*turns, "done", tools=[peek])
    await run_once(agent, run_id="r", session_id="s", user_id=7, context={"seen": []})
    assert json.loads(results_seen(agent)[1]) == ["r", "s", "7", "c2", {"seen": [1]}, None]


async def test_deps_are_entered_each_time_a_run_is_taken_and_left_in_the_same_task():
    log = []

    @contextlib.asynccontextmanager
    async def deps(run):
        task = asyncio.current_task()
        log.append(f"enter {run.user_id}")
        yield len(log)
        log.append(f"leave {task is asyncio.current_task()}")

    @tool(approval=True)
    def use(ctx: ToolContext[int]):
        return ctx.deps

    agent = agent_with(call("use"), "done", tools=[use])
    async with Runtime([agent], store=":memory:", deps=deps) as runtime:
        run = await runtime.start(agent, "go", user_id="ann")
        [pending] = (await run.result()).pending
        assert log == ["enter ann", "leave True"]
        await run.approve(pending.id)
        await run.result()
        assert log == ["enter ann", "leave True"] * 2
    assert results_seen(agent) == ["3"]


async def a_coroutine():
    return "deps"


async def an_async_generator():
    yield "deps"


@pytest.mark.parametrize("factory", [lambda: "deps", a_coroutine, an_async_generator])
async def test_deps_factories_of_every_kind(factory):
    def use(ctx: ToolContext):
        return ctx.deps

    agent = agent_with(call("use"), "done", tools=[use])
    await run_once(agent, runtime={"deps": factory})
    assert results_seen(agent) == ["deps"]


async def test_a_failing_deps_factory_fails_the_run_without_its_text():
    result = await run_once(agent_with("done"), runtime={"deps": raising(OSError("dsn with a password"), True)})
    assert result.error == "deps_failed: the deps factory raised OSError"


async def test_progress_is_journalled_before_the_result():
    def work(ctx: ToolContext):
        for percent in (10, 90):
            ctx.progress({"percent": percent})

    agent = agent_with(call("work"), "done", tools=[work])
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "go")
        events = [event async for event in run.events() if event.type.startswith("tool")]
    assert [event.payload.get("progress") for event in events] == [None, {"percent": 10}, {"percent": 90}, None]


async def test_the_model_is_told_when_a_result_fails_its_check():
    assert "failed its check" in await outcome_of(lambda: "", check=bool)


class Ambiguous:
    def __bool__(self):
        raise ValueError("the truth value of an array is ambiguous")


class Odd(Exception):
    exceptions = None


async def awaits_something_cancelled(*_):
    (doomed := asyncio.Future()).cancel()
    await doomed


@pytest.mark.parametrize(
    ("subject", "options", "text"),
    [
        (raising(ToolError("gone", code=404), False), {}, "Error: gone"),
        (raising(ToolError(Hostile()), False), {}, "Error: [unreadable ToolError]"),
        (raising(Odd(), False), {}, "raised Odd"),
        (lambda: "ran", {"check": lambda _: Ambiguous()}, "failed its check"),
        (lambda: "ran", {"check": awaits_something_cancelled}, "raised CancelledError"),
        (lambda: "ran", {"authorize": lambda _: Ambiguous()}, "denied"),
    ],
)
async def test_odd_user_code_costs_only_its_own_call(subject, options, text, caplog):
    assert text in await outcome_of(subject, **options)
    assert "actor crashed" not in caplog.text


@pytest.mark.parametrize("amount", ['"NaN"', '" -inf"', '"1e999"', "1e999"])
async def test_a_number_that_is_not_finite_cannot_slip_past_a_rule(amount):
    def pay(amount: float): ...

    assert "Invalid arguments" in await outcome_of(pay, f'{{"amount": {amount}}}')
