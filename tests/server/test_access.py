"""Nobody reads, joins, blocks or probes what is another's, and an owner sees no internals."""

import base64
import json

import pytest

from callboard import Agent, Invalid, Runtime, ToolContext
from callboard.evals import evaluate, fork, load_cases
from callboard.server import Caller, bearer, create_app
from callboard.server.routes import OPERATIONS
from callboard.testing import ScriptedModel, call
from callboard_protocol.codec import digest
from tests.server.site import SECRET
from tests.support import Gate

PHOTO = b"<script>a photo</script>"
UPLOAD = {"data": base64.b64encode(PHOTO).decode(), "media_type": "text/html"}
ABOUT_ONE = [one for one in OPERATIONS if "{" in one.path]
NO_SUCH = {"run_id": "run_" + "0" * 27, "session_id": "ses_" + "0" * 27}


async def attempt(client, operation, ids, call_id="none"):
    known = {"call_id": call_id, "result": 1, "agent": "echo", "input": "hi"}
    body = operation.body and {name: known[name] for name in known if name in operation.body.model_fields}
    path = operation.path.format(hash=digest(PHOTO), **ids)
    return await client.request(operation.method, path, json=body, params={"wait": "false", "seq": 1})


async def test_every_route_needs_credentials(site):
    for operation in OPERATIONS:
        for header in ({}, {"Authorization": "Bearer wrong"}):
            site.nobody.headers = header
            response = await attempt(site.nobody, operation, NO_SUCH)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), operation.path
    assert await site.root.read("/runs") == {"runs": [], "next": None}
    assert await site.nobody.read("/healthz") == {"status": "ok"}


@pytest.mark.parametrize("names", [{}, {"run_id": "order-1", "session_id": "chat"}])
async def test_on_every_route_anothers_run_is_the_same_as_none(site, names):
    run = await site.ada.start("shop", files=[UPLOAD], **names)
    before = await site.root.read(f"/runs/{run['run_id']}/state")
    for ids in (run, names or run, run | {"run_id": before["children"][0]}):
        for operation in ABOUT_ONE:
            real = await attempt(site.bob, operation, ids, run["pending"][0]["id"])
            none = await attempt(site.bob, operation, NO_SUCH)
            assert real.status_code == none.status_code == 404, operation.path
            kind = "run_id" if "run_id" in operation.path else "session_id"
            assert real.text.replace(ids[kind], NO_SUCH[kind]) == none.text
    assert await site.root.read(f"/runs/{run['run_id']}/state") == before


@pytest.mark.parametrize(
    ("caller", "allowed"),
    [
        ("ada", {"start_run", "list_runs", "get_run", "follow_run", "cancel", "get_session", "get_file"}),
        ("mia", {"start_run", "list_runs", "get_run", "list_approvals", "approve", "reject", "resolve"}),
        ("root", {one.handler.__name__ for one in OPERATIONS} - {"get_request"}),  # event 1 is no request
    ],
)
async def test_what_each_role_may_do(site, caller, allowed):
    for operation in OPERATIONS:
        run = await site.ada.start("shop", files=[UPLOAD])
        response = await attempt(getattr(site, caller), operation, run, run["pending"][0]["id"])
        expected = (200, 202) if operation.handler.__name__ in allowed else (403, 404)
        assert response.status_code in expected, (operation.path, response.text)


async def test_chosen_ids_are_each_users_own(site):
    names = {"run_id": "order-1", "session_id": "chat"}
    ada, bob = await site.ada.start("echo", "a", **names), await site.bob.start("echo", "b", **names)
    assert (ada["output"], bob["output"]) == ("You said a", "You said b")
    assert await site.ada.start("echo", "a", **names) == ada == await site.ada.read("/runs/order-1")
    assert await site.ada.start("echo", "a", run_id=ada["run_id"], session_id=ada["session_id"]) == ada
    assert [one["content"] for one in (await site.bob.read("/sessions/chat"))["messages"]] == ["b", "You said b"]


async def test_ids_made_in_code_serve_their_user_only(site):
    await site.runtime.run("echo", "first", run_id="r1", session_id="s1", user_id="ada")
    assert (await site.ada.start("echo", session_id="s1"))["session_id"] == "s1"
    await site.bob.start("echo", "first", run_id="r1", session_id="s1")
    assert [row.user_id for row in await site.runtime.runs(session_id="s1")] == ["ada", "ada"]


async def test_a_start_cannot_join_cancel_or_reserve_what_is_anothers(site):
    run = await site.ada.start("shop")
    unused = (await site.ada.start("echo", run_id="x"))["run_id"] + "y"
    for field in NO_SUCH:
        for taken in (run[field], NO_SUCH[field], unused):
            body = {"agent": "shop", "input": "hello", "on_busy": "cancel", field: taken}
            assert (await site.bob.post("/runs", json=body)).status_code == 404
    assert (await site.ada.read(f"/runs/{run['run_id']}"))["status"] == "paused"


async def test_lists_and_their_cursors_are_scoped(site):
    run = await site.ada.start("shop")
    own = await site.bob.start("echo")
    assert [row["run_id"] for row in (await site.bob.read("/runs"))["runs"]] == [own["run_id"]]
    for query in ({"user_id": "ada"}, {"session_id": run["session_id"]}, {"status": "paused"}):
        assert (await site.bob.read("/runs", **query))["runs"] == []
    for run_id in (run["run_id"], NO_SUCH["run_id"]):
        assert (await site.bob.get("/runs", params={"before": run_id})).status_code == 404
        assert (await site.bob.get("/runs", params={"parent_id": run_id})).status_code == 403


async def test_an_owner_reads_no_internals_anywhere(site):
    runs = [await site.ada.start(agent, stream=True) for agent in ("shop", "planned", "doomed")]
    seen = [*runs, await site.ada.read(f"/runs/{runs[0]['run_id']}")]
    [held] = (await site.mia.read("/approvals"))["runs"][0]["pending"]
    assert held["arguments"] == {"note": SECRET, "amount": 5}
    await site.mia.post(f"/runs/{runs[0]['run_id']}/approve", json={"call_id": held["id"]})
    for run in runs:
        assert SECRET in json.dumps(await site.root.events(run["run_id"]))
        seen += [await site.ada.events(run["run_id"]), await site.ada.read(f"/sessions/{run['session_id']}")]
    assert not any(word in json.dumps(seen) for word in (SECRET, "ledger", "refund", "broken"))
    assert [(one["role"], one["content"]) for one in seen[5]["messages"]] == [("user", "hello"), ("assistant", "Done.")]
    assert runs[2]["error"]["code"] == "tool_error"
    [child] = (await site.root.read(f"/runs/{runs[0]['run_id']}/state"))["children"]
    assert (await site.ada.get(f"/runs/{child}")).status_code == 404
    [decision] = [event for event in await site.root.events(runs[0]["run_id"]) if event["type"] == "decision"]
    assert decision["payload"]["by"] == "mia"


async def test_an_owner_gets_the_tokens_of_the_answer_only(open_site):
    gate = Gate()

    async def notes(request):
        await gate()
        return f"{SECRET} notes"

    site = await open_site()
    site.runtime.agents["planned"].models[0].script = (notes, "All is fine.")
    run = await site.ada.start("planned", stream=True, wait=False)
    await gate.reached()
    tokens = []
    async for event in site.ada.follow(run["run_id"], after=1):
        gate.open()
        tokens += [event["payload"]["text"]] if event["type"] == "token" else []
        assert event["type"] != "run_start"
    assert "".join(tokens) == "All is fine."


async def test_an_owner_gets_their_own_files_as_downloads_and_not_a_tools(site):
    run = await site.ada.start("shop", files=[UPLOAD])
    files = f"/sessions/{run['session_id']}/files"
    own = await site.ada.get(f"{files}/{digest(PHOTO)}")
    assert (own.content, own.headers["content-type"]) == (PHOTO, "application/octet-stream")
    statement = f"{files}/{digest(f'{SECRET} statement')}"
    assert [(await client.get(statement)).status_code for client in (site.ada, site.root)] == [404, 200]


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"user_id": "bob"}, 422), ({"context": {}}, 403), ({"max_cost": 9}, 403), ({"agent": "helper"}, 404)],
)
async def test_a_user_cannot_claim_more_in_a_start(site, fields, status):
    response = await site.ada.post("/runs", json={"agent": "echo", "input": "hi", **fields})
    assert response.status_code == status
    assert "shop" not in response.text and not await site.runtime.runs()


async def test_authentication_may_be_sync_and_set_options(open_site):
    async def plan_of(context: ToolContext):
        return f"{context.user_id} {context.context}"

    agent = Agent(
        "plans", ScriptedModel(call("plan_of"), lambda request: request.messages[-1].content), tools=[plan_of]
    )
    site = await open_site(agent, authenticate=lambda request: Caller(7, options={"context": "gold"}))
    assert (await site.nobody.start("plans"))["output"] == "7 gold"


async def test_true_is_not_a_user(open_site):
    site = await open_site(authenticate=lambda request: True)
    assert (await site.nobody.get("/runs")).status_code == 500


async def test_a_form_from_another_site_cannot_ride_on_cookies(open_site):
    site = await open_site(authenticate=lambda request: 7)
    body = json.dumps({"agent": "echo", "input": "hi"})
    assert (await site.nobody.post("/runs", content=body, headers={"Content-Type": "text/plain"})).status_code == 415
    assert not await site.runtime.runs()
    await site.nobody.start("echo")
    assert [row.user_id for row in await site.runtime.runs()] == ["7"]


def test_there_is_no_open_set_up():
    for make in (
        lambda: create_app(Runtime(store=":memory:"), authenticate=None),
        lambda: bearer(""),
        lambda: Caller(None),
        lambda: Caller("ada", "admin"),
    ):
        with pytest.raises(Invalid):
            make()


async def test_redaction_covers_all_that_is_shown(open_site):
    site = await open_site(redact=lambda text: text.replace(SECRET, "[gone]").replace("run_", "[id]"))
    run = await site.root.start("shop", SECRET, stream=True, files=[UPLOAD])
    events = await site.root.events(run["run_id"], wait=False)
    seq = max(event["seq"] for event in events if event["type"] == "llm_request")
    shown = [json.dumps(events), (await site.root.get(f"/runs/{run['run_id']}/request?seq={seq}")).text]
    shown += [(await attempt(site.root, one, run)).text for one in OPERATIONS if one.method == "GET"]
    assert SECRET not in "".join(shown) and "a photo" not in "".join(shown)
    assert "[gone] policy" in shown[1] and events[0]["payload"]["run_id"] == run["run_id"]


async def test_forks_and_evals_are_for_operators_only(site, store, tmp_path):
    real = await site.ada.start("echo", session_id="chat")
    await fork(site.runtime, real["run_id"], 1, input=SECRET)
    (tmp_path / "app.py").write_text("from tests.server.site import agents\necho = agents()[0]")
    case = {"name": "c", "input": SECRET, "user_id": "ada", "history": [{"role": "user", "content": SECRET}]}
    (tmp_path / "c.jsonl").write_text(json.dumps(case | {"expect": {"contains": SECRET}}))
    await evaluate(load_cases(tmp_path / "c.jsonl"), store=store)
    *experiments, _ = (await site.root.read("/runs"))["runs"]
    assert len(experiments) == 4
    for client in (site.ada, site.mia):
        page = await client.read("/runs", limit=2)
        seen = page["runs"]
        while page["next"]:
            page = await client.read("/runs", limit=2, before=page["next"])
            seen += page["runs"]
        assert [run["run_id"] for run in seen] == [real["run_id"]]
        for run in experiments:
            for path in (f"/runs/{run['run_id']}", f"/runs/{run['run_id']}/events", f"/sessions/{run['session_id']}"):
                assert (await client.get(path)).status_code == 404
