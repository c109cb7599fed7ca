"""Starting, reading and following runs over HTTP, and what bad requests get."""

import asyncio
import json
from urllib.parse import quote

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from callboard import Agent, Runtime
from callboard.server import create_app, endpoint
from callboard.testing import ScriptedModel
from tests.server.site import SECRET, Client, agents, authenticate, serving
from tests.support import Gate, until


def slow_agent(gate, text="one two three"):
    async def reply(request):
        await gate()
        return text

    return Agent("slow", ScriptedModel(reply))


async def test_a_start_answers_once_stored_and_can_be_repeated(open_site):
    gate = Gate()
    site = await open_site(slow_agent(gate))
    body = {"agent": "slow", "input": "go", "run_id": "job-1"}
    for _ in range(2):
        response = await site.root.post("/runs", json=body)
        assert (response.status_code, response.json()["run_id"], response.json()["output"]) == (202, "job-1", None)
    assert (await site.root.post("/runs", json=body | {"input": "other"})).status_code == 409
    gate.open()
    done = await site.root.read("/runs/job-1", wait=True)
    assert (done["status"], done["output"], gate.entered) == ("completed", "one two three", 1)
    again = await site.root.post("/runs", json=body)
    assert (again.status_code, again.json()) == (200, done)


async def test_events_come_live_and_resume_from_the_last_id(open_site):
    gate = Gate()
    site = await open_site(slow_agent(gate, "one\u2028two\n\nid: 9 three"))
    run_id = (await site.root.start("slow", stream=True, wait=False))["run_id"]
    events = []
    async for event in site.root.follow(run_id):
        events.append(event)
        if event["type"] == "llm_request":
            gate.open()
    assert "".join(e["payload"]["text"] for e in events if e["type"] == "token") == "one\u2028two\n\nid: 9 three"
    stored = [event for event in events if event["seq"]]
    assert [event["seq"] for event in stored] == list(range(1, len(stored) + 1)) and stored[-1]["type"] == "run_end"
    for last in (3, len(stored), 10**9):
        assert await site.root.events(run_id, {"Last-Event-ID": str(last)}, after=1) == stored[last:]
    assert (await site.root.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": "x"})).status_code == 422


@pytest.mark.databases
async def test_any_server_on_the_store_serves_any_run(open_site):
    first, second = await open_site(), await open_site(runtime={"worker": False})
    run = await first.root.start("shop")
    path, decision = f"/runs/{run['run_id']}", {"call_id": run["pending"][0]["id"]}
    reading = asyncio.create_task(second.root.events(run["run_id"]))
    assert (await second.root.post(f"{path}/reject", json=decision | {"reason": "too late"})).status_code == 200
    assert (await first.root.post(f"{path}/approve", json=decision)).status_code == 409
    events = await reading
    assert events[-1]["payload"]["output"] == "Done."
    last = max(event["seq"] for event in events if event["type"] == "llm_request")
    sent = await second.root.read(f"{path}/request", seq=last)
    assert sent["instructions"] == f"{SECRET} policy" and sent["messages"][-1]["content"].endswith("too late")
    assert (await second.root.read(f"{path}/state", at=1))["status"] == "queued"


async def test_pause_resume_cancel_and_erase(site):
    run = await site.root.start("shop")
    path, session = f"/runs/{run['run_id']}", f"/sessions/{run['session_id']}"
    busy = await site.root.post("/runs", json={"agent": "echo", "input": "", "session_id": run["session_id"]})
    assert (busy.status_code, busy.json()["error"]["code"]) == (409, "session_busy")
    for command, status in (("pause", "paused"), ("resume", "paused"), ("cancel", "cancelled")):
        assert (await site.root.post(f"{path}/{command}")).status_code == 200
        assert (await site.root.read(path, wait=True))["status"] == status
    assert {"halt", "resumed", "stop"} <= {event["type"] for event in await site.root.events(run["run_id"])}
    assert (await site.root.delete(session)).json() == {"erased_runs": 2}
    assert [(await site.root.get(gone)).status_code for gone in (path, session)] == [404, 404]


async def test_paging_and_awkward_ids(site):
    ids = ["a/b", "日本 #?%", "plain"]
    for run_id in ids:
        await site.runtime.run("echo", 2**70, run_id=run_id, user_id="ada")
        assert (await site.ada.read(f"/runs/{quote(run_id, safe='')}"))["output"] == f"You said {2**70}"
    first = await site.ada.read("/runs", limit=2)
    second = await site.ada.read("/runs", limit=2, before=first["next"])
    assert [row["run_id"] for row in first["runs"] + second["runs"]] == ids[::-1] and second["next"] is None


async def test_overload_is_429_with_retry_after(open_site):
    gate = Gate()
    site = await open_site(slow_agent(gate), runtime={"max_runs": 1, "max_queued": 1})
    responses = [await site.root.post("/runs", json={"agent": "slow", "input": "go"}) for _ in range(3)]
    assert [response.status_code for response in responses] == [202, 202, 429]
    assert responses[2].headers["retry-after"] == "1"
    await gate.reached()
    gauges = await site.root.read("/gauges")
    assert (gauges["active_runs"], gauges["queued_runs"]) == (1, 1)
    assert [pool["in_use"] for pool in gauges["permits"] if pool["name"].startswith("model:")] == [1]
    gate.open()


@pytest.mark.parametrize("held", ["/events", "?wait=true"])
async def test_one_user_cannot_hold_every_connection_and_leaving_frees_it(open_site, monkeypatch, held):
    monkeypatch.setattr(endpoint, "MAX_REQUESTS_A_USER", 1)
    gate = Gate()
    site = await open_site(slow_agent(gate))
    run = await site.runtime.start("slow", "go", user_id="ada")

    async def hold():
        while True:
            await site.ada.get(f"/runs/{run.id}{held}")

    async def listing_gives(status):
        return (await site.ada.get("/runs")).status_code == status

    holding = asyncio.create_task(hold())
    await until(lambda: listing_gives(429))
    assert (await site.bob.get("/runs")).status_code == 200
    holding.cancel()
    await until(lambda: listing_gives(200))
    gate.open()


async def endless():
    for _ in range(100):
        yield b" " * 100_000


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        (b'{"agent": "echo", "input": NaN}', 400, "not valid JSON"),
        (b"[" * 1_000_000, 400, "recursion"),
        (b'{"agent": "echo", "input": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested"),
        (b" " * 5_000_000, 413, "limit"),
        (endless, 413, "limit"),
        (b"[]", 422, "the body"),
        (b'{"agent": "echo"}', 422, "input"),
        (b'{"agent": "echo", "input": "", "run_id": ".."}', 422, "run_id"),
        (b'{"agent": "echo", "input": "", "timeout": 1e999}', 422, "timeout"),
        (b'{"agent": "nobody", "input": ""}', 404, "nobody"),
    ],
    ids=range(12),
)
async def test_a_bad_body_is_refused_with_its_cause(site, body, status, cause):
    response = await site.root.post("/runs", content=body() if callable(body) else body)
    assert response.status_code == status and cause in response.json()["error"]["message"]
    assert not await site.runtime.runs()


async def test_the_deepest_body_allowed_is_stored_whole(site):
    deep = json.loads("[" * 62 + "1" + "]" * 62)
    run = await site.root.start("echo", deep)
    assert (await site.root.read(f"/runs/{run['run_id']}/state"))["input"]["text"] == deep


async def test_a_mounted_app_says_when_its_host_has_not_opened_the_runtime(store):
    runtime = Runtime(agents(), store=store)
    host = Starlette(routes=[Mount("/ai", create_app(runtime, authenticate=authenticate))])
    async with serving(host) as url, Client(f"{url}/ai", "ada") as ada:
        assert [(await ada.get(path)).status_code for path in ("/healthz", "/runs")] == [503, 503]
        async with runtime:
            assert (await ada.start("echo"))["output"] == "You said hello"
            assert (await ada.read("/openapi.json"))["servers"] == [{"url": "/ai"}]
            run = await ada.start("shop")
            events = ada.follow(run["run_id"])
            await anext(events)
        assert "run_end" not in [event["type"] async for event in events]


async def test_only_the_viewers_own_files_are_served(site):
    page = await site.nobody.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for path in ("/static/..%2Fapp.py", "/static/%2E%2E", "/static/%00"):
        assert (await site.nobody.get(path)).status_code == 404
