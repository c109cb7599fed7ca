"""Named errors, retries, fallback, admission and closing."""

import asyncio
import time
from email.utils import formatdate

import pytest

from callboard import Agent, LocalModel, Model, ModelError, Runtime
from callboard.llm import adapter
from callboard.testing import ScriptedModel
from callboard_protocol.chat import Reply
from tests.llm.llama import free_port
from tests.llm.wire import chunk, raw, run_once, say, sse
from tests.support import Gate


def error(status, message="no", **fields):
    return raw({"error": {"message": message, **fields}}, status, retry_after="0")


@pytest.mark.parametrize(
    ("answer", "code", "requests"),
    [
        (error(401), "bad_key", 1),
        (error(403), "bad_key", 1),
        (error(404), "unknown_model", 1),
        (error(402), "out_of_money", 1),
        (error(429, type="insufficient_quota"), "out_of_money", 1),
        (error(429, details={"error_code": "enforced_spend_limit_reached"}), "out_of_money", 1),
        (error(400, "Your credit balance is too low"), "out_of_money", 1),
        (error(429, "Check your plan and billing details"), "rate_limit", 3),
        (error(429, "Request too large for gpt-5"), "rate_limit", 1),
        (error(429, details=[{"violations": [{"quotaId": "RequestsPerDayPerModel"}]}]), "rate_limit", 1),
        (raw("slow down", 429, x_should_retry="false"), "rate_limit", 1),
        (raw("tomorrow", 429, retry_after="86400"), "rate_limit", 1),
        (error(400, code="content_filter"), "refusal", 1),
        (error(400), "bad_request", 1),
        (error(400, code="tool_use_failed"), "bad_request", 3),
        (error(500, "tools param requires --jinja flag"), "bad_request", 1),
        (raw("", 307, location="/elsewhere"), "bad_request", 1),
        (error(408), "outage", 3),
        (error(529), "outage", 3),
        (raw("<html>\x1b[2J" + "x" * 10**6, 502, retry_after="0"), "outage", 3),
    ],
)
async def test_errors_are_named_and_retried_only_where_waiting_helps(server, answer, code, requests):
    server.answers = [answer] * 3
    result = (await run_once(server.model(retries=2))).result
    assert (result.error_code, len(server.seen)) == (code, requests)
    assert "openai:test" in result.error and result.error.isprintable() and len(result.error) < 900


async def test_a_refused_connection_is_an_outage():
    model = Model("openai:test", base_url=f"http://127.0.0.1:{free_port()}/v1", retries=0)
    assert (await run_once(model)).result.error_code == "outage"


@pytest.mark.parametrize(
    "answer",
    [
        lambda: raw("", 429, retry_after="0.7"),
        lambda: raw("", 503, retry_after_ms="700", retry_after="0"),
        lambda: raw("", 503, retry_after=formatdate(time.time() + 2.5, usegmt=True)),
        lambda: raw({"error": {"details": [{"retryDelay": "0.7s"}]}}, 429),
    ],
)
async def test_the_wait_that_a_provider_asks_for_is_kept(server, answer):
    server.answers = [answer()]
    assert (await run_once(server.model(retries=1))).result.output == "done"
    assert server.seen[1].at - server.seen[0].at >= 0.69


async def test_a_fallback_takes_over_after_a_reset(server):
    server.answers = [raw(sse(chunk(content="wrong"))), say("right")]
    outcome = await run_once([server.model(), server.model("anthropic")], stream=True)
    assert outcome.result.output == outcome.shown == "right"
    assert outcome.replies[0]["model"] == "anthropic:test"


async def test_a_fallback_hides_no_mistake_and_every_failure_is_told(server):
    server.answers = [error(503, "first"), error(401, "second")]
    result = (await run_once([server.model(name=name) for name in "abc"])).result
    assert (result.error_code, len(server.seen)) == ("bad_key", 2)
    assert "first" in result.error and "second" in result.error


async def test_a_model_that_was_down_gets_one_try_until_it_is_back(server):
    server.answers = [error(503), error(503), say("1"), error(503), say("2"), say("3")]
    agent = Agent("a", model=[server.model(name="a", retries=1), server.model(name="b")])
    async with Runtime([agent], store=":memory:") as runtime:
        assert [(await runtime.run(agent, "hi")).output for _ in range(3)] == ["1", "2", "3"]
    assert "".join(seen.body["model"] for seen in server.seen) == "aababa"


async def test_a_call_under_way_keeps_its_retries_when_another_finds_the_model_down(monkeypatch):
    monkeypatch.setattr(adapter, "FIRST_BACKOFF", 0)
    gate, tries = Gate(), []

    async def primary(request):
        tries.append(text := request.messages[0].content)
        if text == "early":
            await gate()
        return "primary" if text == "early" and tries.count(text) == 3 else ModelError("busy", code="outage")

    agent = Agent("a", model=[ScriptedModel(primary, retries=2), ScriptedModel("spare", name="spare")])
    async with Runtime([agent], store=":memory:") as runtime:
        early = await runtime.start(agent, "early")
        assert (await runtime.run(agent, "late")).output == "spare"
        gate.open()
        assert (await early.result()).output == "primary"


async def test_a_429_holds_other_runs_too(server):
    server.answers = [raw("", 429, retry_after="0.5")]
    agent = Agent("a", model=server.model())
    async with Runtime([agent], store=":memory:") as runtime:
        assert (await runtime.run(agent, "first")).error_code == "rate_limit"
        assert (await runtime.run(agent, "second")).output == "done"
    assert server.seen[1].at - server.seen[0].at >= 0.49


async def test_a_line_does_not_wait_on_a_model_that_only_refuses(server):
    server.answers = [raw("", 429, retry_after="0.05")] * 1000
    agent = Agent("a", model=server.model(retries=4, max_concurrency=1))
    async with Runtime([agent], store=":memory:") as runtime:
        results = await asyncio.gather(*(runtime.run(agent, "hi") for _ in range(40)))
    assert {result.error_code for result in results} == {"rate_limit"}
    assert len(server.seen) < 40


async def test_stray_429s_fail_no_run_of_a_crowd(server):
    server.answers = [raw("", 429, retry_after="0.01"), say("done")] * 200
    agent = Agent("a", model=server.model(retries=4, max_concurrency=4))
    async with Runtime([agent], store=":memory:") as runtime:
        results = await asyncio.gather(*(runtime.run(agent, "hi") for _ in range(100)))
    assert {result.status for result in results} == {"completed"}


async def test_a_request_that_cannot_be_written_crashes_nothing(server, caplog):
    result = (await run_once(server.model(extra_headers={7: "x"}))).result
    assert result.error_code == "bad_request" and "crashed" not in caplog.text


class Clocked(LocalModel):
    """Notes each call, and raises or returns what it is given before it says "done"."""

    def __init__(self, calls, *script, **settings):
        super().__init__("local:test", **settings)
        self.calls, self.script = calls, list(script)

    async def complete(self, request, emit):
        self.calls.append((request.messages[-1].content, time.monotonic()))
        step = self.script.pop(0) if self.script else Reply(text="done", usage={"input_tokens": 100})
        if isinstance(step, BaseException):
            raise step
        return step


@pytest.mark.parametrize("limit", [{"rpm": 1200}, {"tpm": 120_000}])
async def test_agents_share_a_quota_first_come_first_served(limit):
    calls = []
    agents = [Agent("a", model=Clocked(calls, **limit)), Agent("b", model=Clocked(calls))]
    async with Runtime(agents, store=":memory:") as runtime:
        runs = [await runtime.start(agents[n % 2], f"{n:<300}") for n in range(10)]
        await asyncio.gather(*(run.result() for run in runs))
    assert [int(text) for text, _ in calls] == list(range(10))
    assert calls[-1][1] - calls[0][1] >= 8 * 0.05


async def test_concurrency_is_bounded_and_a_cancelled_waiter_loses_no_permit():
    active, peak, go = 0, 0, asyncio.Event()

    class Slow(LocalModel):
        async def complete(self, request, emit):
            nonlocal active, peak
            active += 1
            peak = max(peak, active)
            await go.wait()
            await asyncio.sleep(0.01)
            active -= 1
            return Reply(text="done")

    agent = Agent("a", model=Slow("local:slow", max_concurrency=2))
    async with Runtime([agent], store=":memory:") as runtime:
        runs = [await runtime.start(agent, "hi") for _ in range(9)]
        for run in runs[3:6]:
            await run.cancel()
        go.set()
        assert [(await run.result()).status for run in runs].count("completed") == 6
        assert peak == 2
        peak = 0
        await asyncio.gather(*(runtime.run(agent, "hi") for _ in range(6)))
    assert peak == 2


async def test_no_permit_is_held_across_a_back_off_and_closing_ends_one(server):
    server.answers = [raw("", 503, retry_after="100")]
    agent = Agent("a", model=server.model(retries=1, max_concurrency=1))
    async with asyncio.timeout(15), Runtime([agent], store=":memory:") as runtime:
        await runtime.start(agent, "first")
        assert (await runtime.run(agent, "second")).output == "done"
    assert len(server.seen) == 2


async def test_closing_turns_away_calls_that_wait_for_quota_and_they_resume_later(tmp_path):
    calls = []
    agent = Agent("a", model=Clocked(calls, rpm=1))
    async with asyncio.timeout(15), Runtime([agent], store=tmp_path / "runs.db") as runtime:
        await runtime.run(agent, "first")
        await runtime.start(agent, "second", run_id="r")
        await asyncio.sleep(0.05)
    assert len(calls) == 1
    async with Runtime([agent], store=tmp_path / "runs.db") as runtime:
        assert (await (await runtime.get("r")).result()).output == "done"


async def test_a_local_model_is_retried_and_its_text_made_storable():
    model = Clocked([], ModelError("busy", code="outage"), Reply(text="a\ud800", opaque={1: b"x"}))
    outcome = await run_once(model)
    assert outcome.result.output == "a\ufffd"
    assert outcome.replies[0]["model"] == "local:test"


@pytest.mark.parametrize(("step", "named"), [(KeyError("private"), "KeyError"), ("private", "not a Reply")])
async def test_a_local_models_bug_is_named_only_by_type(step, named):
    calls = []
    result = (await run_once(Clocked(calls, step))).result
    assert named in result.error and "private" not in result.error and len(calls) == 1


@pytest.mark.parametrize(("written", "code"), [(1948, "output_limit"), (1947, None)])
async def test_a_response_that_fills_the_window_is_cut_off_though_it_is_called_completed(server, written, code):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "So far"}]}]
    usage = {"input_tokens": 100, "output_tokens": written}
    server.answers = [raw({"status": "completed", "output": output, "usage": usage})]
    result = (await run_once(server.model("openai-responses", context_window=2048))).result
    assert (result.error_code, result.text) == (code, "So far")
