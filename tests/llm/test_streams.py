"""Streams, replies and tool names, including those of servers that bend the protocol."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from callboard import Agent, Model, Runtime
from tests.llm.wire import PROTOCOLS, REPLIES, chunk, hang, mocked, raw, run_once, say, spy, sse

every_protocol = pytest.mark.parametrize("prefix", PROTOCOLS)
both_modes = pytest.mark.parametrize("stream", [False, True])


def fragment(index, id, name, arguments):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    made = {"index": index, "id": id, "function": function}
    return chunk(tool_calls=[{key: value for key, value in made.items() if value is not None}])


X, Y = '{"x":1}', '{"x":2}'
AB = [("a", {"x": 1}), ("b", {"x": 2})]
AA = [("a", {"x": 1}), ("a", {"x": 2})]
ONE = [("a", {"x": 1})]
FRAGMENTS = {
    "interleaved": ([(0, "1", "a", ""), (1, "2", "b", '{"x"'), (0, None, None, X), (1, None, None, ":2}")], AB),
    "all at index 0": ([(0, "1", "a", ""), (0, None, None, X), (0, "2", "b", ""), (0, None, None, Y)], AB),
    "index 0, no ids": ([(0, None, "a", X), (0, None, "b", Y)], AB),
    "index 0, no ids, one tool": ([(0, "", "a", ""), (0, "", "", X), (0, "", "a", ""), (0, "", "", Y)], AA),
    "index 0, one id": ([(0, "1", "a", X), (0, "1", "a", Y)], AA),
    "no index": ([(None, "1", "a", '{"x"'), (None, None, None, ":1}"), (None, "2", "b", Y)], AB),
    "interleaved by id": ([(0, "1", "a", '{"x"'), (0, "2", "b", Y), (0, "1", None, ":1}")], AB),
    "one id at two indexes": ([(0, "1", "a", X), (1, "1", "a", X)], ONE * 2),
    "counting from 1": ([(1, "1", "a", X), (5, "2", "b", Y)], AB),
    "everything repeated": ([(0, "1", "a", '{"x"'), (0, "1", "a", ":1}"), (0, "1", "a", "")], ONE),
    "a new id each time": ([(0, "1", "a", ""), (0, "2", None, '{"x"'), (0, "3", "a", ":1}")], ONE),
    "a new index each time": ([(0, "1", "a", ""), (1, None, None, '{"x"'), (2, None, None, ":1}")], ONE),
    "a summary at the end": ([(0, "1", "a", '{"x"'), (0, None, None, ":1}"), (0, "1", "a", X)], ONE),
    "cumulative": ([(0, "1", "a", '{"x"'), (0, None, None, '{"x":1'), (0, None, None, X)], ONE),
    "a placeholder first": ([(0, "1", "a", "{}"), (0, None, None, X)], ONE),
    "the name comes late": ([(0, "1", None, None), (0, None, "a", X), (0, "2", None, None), (0, None, "b", Y)], AB),
    "the name in pieces": ([(0, "1", "lo", None), (0, None, "ng", X)], [("long", {"x": 1})]),
    "an object for arguments": ([(0, "1", "a", {"x": 1})], ONE),
    "no arguments, twice": ([(0, "1", "a", ""), (0, "2", "a", "")], [("a", {})] * 2),
    "nested": ([(0, "1", "a", '{"x":'), (0, None, None, X), (0, None, None, "}")], [("a", {"x": {"x": 1}})]),
}


@pytest.mark.parametrize(("fragments", "calls"), FRAGMENTS.values(), ids=FRAGMENTS)
async def test_fragments_are_assembled(server, fragments, calls):
    ran = []
    server.answers = [raw(sse(*(fragment(*one) for one in fragments), chunk("stop"), "[DONE]"))]
    await run_once(server.model(), stream=True, tools=[spy(name, ran) for name in ("a", "b", "long")])
    assert ran == calls
    ids = [call["id"] for call in server.seen[1].body["messages"][1]["tool_calls"]]
    assert len(set(ids)) == len(calls)
    assert [message["tool_call_id"] for message in server.seen[1].body["messages"][2:]] == ids


@every_protocol
@both_modes
async def test_a_tool_loop_counts_usage_alike(server, prefix, stream):
    ran = []
    server.answers = [say("", [("c1", "a", {"n": 2**70})]), say("晴 ☀")]
    outcome = await run_once(server.model(prefix), stream=stream, tools=[spy("a", ran)])
    usage = outcome.result.usage
    assert (outcome.result.output, ran) == ("晴 ☀", [("a", {"n": 2**70})])
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (200, 20, 80)
    assert outcome.shown == ("晴 ☀" if stream else "")
    assert str(2**70).encode() in server.seen[1].raw


@every_protocol
@pytest.mark.parametrize("ending", ["", sse("[DONE]"), sse({"error": {"message": "busy"}}), 'data: {"cho'])
async def test_a_broken_stream_is_retried_after_a_reset(server, prefix, ending):
    _, events = REPLIES[prefix]("wrong", ())
    server.answers = [raw(sse(*events[:4]) + ending), say("right")]
    outcome = await run_once(server.model(prefix, retries=1), stream=True)
    assert outcome.result.output == outcome.shown == "right"
    assert [event.type for event in outcome.events].count("reset") == 1


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_any_legal_framing_is_read(server, newline):
    first = json.dumps(chunk(content="a\u2028b"), ensure_ascii=False, indent=1).replace("\n", "\ndata:")
    body = f"\ufeff: hello\n\nevent: x\nid: 1\ndata:{first}\n\ndata:\n\n{sse(chunk('stop')).strip()}"
    server.answers = [raw(body.replace("\n", newline))]
    assert (await run_once(server.model(), stream=True)).result.output == "a\u2028b"


async def test_halves_of_a_character_are_joined_and_strays_replaced(server):
    server.answers = [raw(sse(*(chunk(content=c) for c in ["\ud83d", "\ude00", "\0\udc00"]), chunk("stop")))]
    assert (await run_once(server.model(), stream=True)).result.output == "😀\0\ufffd"


@every_protocol
async def test_a_server_that_ignores_the_mode_is_understood(server, prefix):
    whole, events = REPLIES[prefix]("hello", ())
    server.answers = [raw(whole), raw(sse(*events))]
    streamed = await run_once(server.model(prefix), stream=True)
    assert streamed.result.output == streamed.shown == "hello"
    assert (await run_once(server.model(prefix))).result.output == "hello"


async def test_a_reader_keeps_up_with_a_stream_that_comes_all_at_once():
    client, _ = mocked(("word " * 2000, ()))
    outcome = await run_once(Model("openai:m", base_url="http://127.0.0.1/v1", http_client=client), stream=True)
    assert outcome.shown == "word " * 2000


async def test_a_finished_stream_need_not_close(server):
    server.answers = [hang(sse(chunk("stop", content="hello"), "[DONE]"))]
    assert (await run_once(server.model(), stream=True)).result.output == "hello"


@every_protocol
@pytest.mark.parametrize(
    "body",
    [
        "",
        "<html>",
        "[]",
        "{}",
        "[" * 5000,
        b"\xff\xfe",
        '{"choices":[7],"content":7,"output":7,"candidates":7}',
        sse(7),
    ],
    ids=range(8),
)
async def test_nonsense_is_an_outage_and_crashes_nothing(server, caplog, prefix, body):
    server.answers = [raw(body)]
    assert (await run_once(server.model(prefix))).result.error_code == "outage"
    assert "crashed" not in caplog.text


async def test_an_endless_body_is_refused(server):
    async def endless(request, seen):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(80):
            await response.write(b"[" * 2**20)
        return response

    server.answers = [endless]
    assert "larger than 64 MiB" in (await run_once(server.model())).result.error


@pytest.mark.parametrize("start", ["", sse(chunk(content="a"))])
async def test_silence_times_out_and_frees_the_connection(server, start):
    server.answers = [silent := hang(start)]
    result = (await run_once(server.model(timeout=0.2), stream=True)).result
    assert result.error_code == "outage" and "0.2 s of silence" in result.error
    await silent.left.wait()


async def test_a_lively_stream_outlasts_the_timeout_but_not_the_whole_bound(server):
    async def chatter(request, seen):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(500):
            await response.write(b": still here\n\n")
            await asyncio.sleep(0.02)

    server.answers = [chatter]
    result = (await run_once(server.model(timeout=0.6, max_duration=1), stream=True)).result
    assert "unfinished after 1 s" in result.error


async def test_cancelling_frees_the_connection_and_the_permit(server):
    server.answers = [silent := hang(sse(chunk(content="a")))]
    agent = Agent("a", model=server.model(max_concurrency=1))
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, "hi", stream=True, session_id="s")
        await silent.reached.wait()
        await run.cancel()
        await silent.left.wait()
        assert (await runtime.run(agent, "again", session_id="s")).output == "done"


async def test_a_cut_off_call_never_runs_and_goes_back_as_valid_json(server):
    ran = []
    server.answers = [raw(sse(fragment(0, "1", "a", '{"x":'), chunk("length"), "[DONE]"))]
    await run_once(server.model(), stream=True, tools=[spy("a", ran)])
    assert ran == []
    assert server.seen[1].body["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("prefix", "old", "new"),
    [
        ("openai", '"finish_reason": "tool_calls"', '"finish_reason": "content_filter"'),
        ("anthropic", '"stop_reason": "tool_use"', '"stop_reason": "refusal"'),
        ("gemini", "STOP", "A_NEW_FILTER"),
        ("openai-responses", '"completed"', '"incomplete", "incomplete_details": {"reason": "content_filter"}'),
    ],
)
async def test_a_blocked_reply_runs_no_call(server, prefix, old, new):
    ran = []
    server.answers = [raw(json.dumps(REPLIES[prefix]("so far", [("1", "a", {})])[0]).replace(old, new))]
    result = (await run_once(server.model(prefix), tools=[spy("a", ran)])).result
    assert (result.error_code, result.text, ran) == ("refusal", "so far", [])


@every_protocol
async def test_an_empty_reply_is_never_sent_back(server, prefix):
    server.answers = [say("")]
    assert (await run_once(server.model(prefix))).result.output == "done"
    assert not re.search(rb'"role":"(assistant|model)"', server.seen[1].raw)


@every_protocol
async def test_awkward_tool_names_get_legal_aliases_that_never_collide(server, prefix):
    def offered(seen):
        return re.findall(r'"name": "([^"]*)"', json.dumps(seen.body["tools"]))

    async def call_them_all(request, seen):
        return await say("", [(f"c{n}", name, {}) for n, name in enumerate(offered(seen))])(request, seen)

    await run_once(server.model(prefix), tools=[spy("weather.get", [])])
    names = ["weather.get", "weather_get", "weather/get", "x" * 80, "x" * 81, "9", "天气", *offered(server.seen[0])]
    ran = []
    server.answers = [call_them_all]
    await run_once(server.model(prefix), tools=[spy(name, ran) for name in names])
    aliases = offered(server.seen[1])
    assert len(set(aliases)) == len(names)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", alias) for alias in aliases)
    assert sorted(name for name, _ in ran) == sorted(names)
    assert set(re.findall(r'"name":"([^"]*)"', server.seen[2].raw.decode())) == set(aliases)
