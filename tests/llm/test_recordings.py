"""Real providers' traffic, replayed."""

import json
import random
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from callboard import Agent, Model, Runtime
from tests.llm.llama import require
from tests.llm.wire import raw, reply_to, run_once, spy

ROOT = Path(__file__).resolve().parents[3] / "shared" / "recordings"
FILES = sorted(f"{path.parent.name}/{path.stem}" for path in ROOT.glob("*/*.json"))
ERRORS = {
    "context": "context_overflow",
    "401": "bad_key",
    "bad-key": "bad_key",
    "404": "unknown_model",
    "model-not-found": "unknown_model",
    "429": "rate_limit",
    "error-5": "outage",
    "": "bad_request",
}


def load(name):
    recording = json.loads((ROOT / f"{name}.json").read_text())
    prefix = name.partition("/")[0].removesuffix("-chat")
    return prefix, recording["exchanges"]


def is_stream(exchange):
    return exchange["content_type"].startswith("text/event-stream")


def tools_for(exchange, result="ok"):
    return [spy(name, [], result) for name in {call["name"] for call in exchange["expect"]["tool_calls"]}]


def check(outcome, expect):
    if "error" in expect:
        assert outcome.result.status == "failed"
        assert expect["error"][:60] in outcome.result.error
        assert not outcome.replies
        return
    reply = outcome.replies[0]
    assert reply.get("text", "") == expect["text"]
    assert reply.get("finish", "stop") == expect["finish"]
    if "refusal" in expect:
        assert reply["refusal"] == expect["refusal"]
    for name in ("input_tokens", "output_tokens", "cached_tokens"):
        assert reply.get("usage", {}).get(name, 0) == (expect[name] or 0)
    for call, wanted in zip(reply.get("calls", ()), expect["tool_calls"], strict=True):
        assert call["name"] == wanted["name"]
        assert call["id"] == (wanted["id"] or call["id"])
        if wanted["arguments"] is None:
            assert call["arguments"] == wanted["arguments_raw"]
        else:
            assert (json.loads(call.get("arguments") or "{}") or {}) == wanted["arguments"]
    if expect["finish"] in ("length", "refusal") and not expect["tool_calls"]:
        assert outcome.result.status == "failed"


def test_the_recordings_are_there():
    require(FILES, "../shared/recordings is missing")
    assert {name.partition("/")[0] for name in FILES} == {"openai-chat", "openai-responses", "anthropic", "gemini"}


@pytest.mark.parametrize("name", FILES)
async def test_each_exchange_gives_its_expected_values(server, name):
    prefix, exchanges = load(name)
    for exchange in exchanges:
        server.answers = [raw(exchange["body"], exchange["status"], **exchange["headers"])]
        if exchange["status"] == 200:
            outcome = await run_once(server.model(prefix), stream=is_stream(exchange), tools=tools_for(exchange))
            check(outcome, exchange["expect"])
        else:
            server.answers *= 5  # an overflow is tried again with less
            outcome = await run_once(server.model(prefix))
            assert outcome.result.error_code == next(code for mark, code in ERRORS.items() if mark in name)


@pytest.mark.parametrize("name", [name for name in FILES if any(map(is_stream, load(name)[1]))])
async def test_a_stream_may_be_cut_anywhere(name):
    prefix, exchanges = load(name)
    sizes = random.Random(name)

    async def cut(body):
        place = 0
        while place < len(body):
            size = sizes.choice([1, 1, 2, 3, 7, 40, 300])
            yield body[place : place + size]
            place += size

    for exchange in filter(is_stream, exchanges):
        bodies = [exchange["body"]]

        def handle(request, bodies=bodies):
            body = bodies.pop() if bodies else reply_to(str(request.url), {"stream": True}, "done")
            return httpx.Response(200, content=cut(body.encode()))

        client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
        model = Model(f"{prefix}:test", base_url="http://127.0.0.1/v1", http_client=client, retries=0)
        check(await run_once(model, stream=True, tools=tools_for(exchange)), exchange["expect"])


def history(request):
    return request.get("messages") or request.get("input") or request["contents"]


def facts(node, found):
    """The calls, results and reasoning state in part of a request, in any protocol."""
    if isinstance(node, list):
        for item in node:
            facts(item, found)
    elif isinstance(node, dict):
        call = node.get("function") or node.get("functionCall") or node
        if call is not node or node.get("type") in ("tool_use", "function_call"):
            arguments = call.get("arguments") or call.get("input") or call.get("args") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            found["calls"].append((call["name"], arguments or {}))
        elif node.get("role") == "tool" or node.get("type") in ("tool_result", "function_call_output"):
            result = node.get("content", node.get("output"))
            found["results"].append(result if isinstance(result, str) else result[0].get("text", ""))
        elif "functionResponse" in node:
            found["results"].append(str(next(iter(node["functionResponse"]["response"].values()))))
        else:
            facts([node.get(key) for key in ("content", "parts", "tool_calls")], found)
        for key in ("signature", "thinking", "data", "encrypted_content", "thoughtSignature", "phase"):
            if node.get(key):  # some recorders sent signatures back in URL-safe base64
                found["state"].append(str(node[key]).replace("-", "+").replace("_", "/"))
        if thought := node.get("reasoning_content") or node.get("reasoning"):
            found["state"].append(thought)
    return found


def added(before, after):
    return facts(history(after)[len(history(before)) :], {"calls": [], "results": [], "state": []})


def continuations(name):
    _, exchanges = load(name)
    return [
        (first, second["request"])
        for first, second in pairwise(exchanges)
        if first["status"] == second["status"] == 200
        and first["expect"]["finish"] in ("stop", "tool_calls")
        and len(history(second["request"])) > len(history(first["request"]))
        and history(second["request"])[0] == history(first["request"])[0]
    ]


@pytest.mark.parametrize("name", [name for name in FILES if continuations(name)])
async def test_the_next_request_carries_what_the_recorded_one_did(server, name):
    prefix, _ = load(name)
    for exchange, next_request in continuations(name):
        recorded = added(exchange["request"], next_request)
        results = iter(recorded["results"])
        server.answers, server.seen = [raw(exchange["body"])], []
        agent = Agent("a", model=server.model(prefix), tools=tools_for(exchange, results.__next__))
        async with Runtime([agent], store=":memory:") as runtime:
            for _ in range(2):
                await runtime.run(agent, "hi", session_id="s", stream=is_stream(exchange))
        ours = added(server.seen[0].body, server.seen[1].body)
        made = len(exchange["expect"]["tool_calls"])  # some recorders add calls of their own
        assert ours["calls"] == recorded["calls"][:made]
        assert ours["results"] == recorded["results"][:made]
        # Some recorders drop state that the provider would have taken.
        assert [state for state in ours["state"] if state in recorded["state"]] == recorded["state"]
