"""`callboard serve` and `callboard ui`, as real processes."""

import asyncio
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from tests.server.site import Client, command

APP = """
import asyncio, os
from callboard import Agent, tool
from callboard.testing import ScriptedModel, call

@tool(approval=True)
async def pay(amount: int):
    return "paid"

async def dawdle(request):
    await asyncio.sleep(600)

payer = Agent("payer", ScriptedModel(call("pay", amount=5), "Paid."), tools=[pay])
slow = Agent("slow", ScriptedModel(dawdle))
nosy = Agent("nosy", ScriptedModel(lambda request: str([name for name in os.environ if "sesame" in os.environ[name]])))
runtime_options = {"grace": 0}
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path / "app.py"


def origin(link):
    return f"http://{urlsplit(link).netloc}"


@pytest.mark.parametrize("workers", [1, 2])
async def test_the_token_comes_from_the_environment_and_goes_nowhere(app, store, workers):
    with command("serve", app, "--store", store, "--port", 0, "--workers", workers, token="sesame") as (_, link):
        assert link.startswith("http://127.0.0.1:") and "sesame" not in link
        async with Client(origin(link), "sesame") as operator, Client(origin(link), "sesam") as stranger:
            assert (await operator.start("nosy"))["output"] == "[]"
            assert (await stranger.get("/runs", params={"token": "sesame"})).status_code == 401


async def test_a_stream_resumes_across_a_kill(app, store):
    seen = []
    with command("serve", app, "--store", store, "--port", 0) as (process, link):
        async with Client(origin(link), link.partition("token=")[2]) as client:
            run = await client.start("payer")
            with pytest.raises(httpx.TransportError):
                async for event in client.follow(run["run_id"]):
                    seen.append(event)
                    process.kill()
    with command("serve", app, "--store", store, "--port", urlsplit(link).port, token="t"):
        async with Client(origin(link), "t") as client:
            await client.post(f"/runs/{run['run_id']}/approve", json={"call_id": run["pending"][0]["id"]})
            seen += await client.events(run["run_id"], {"Last-Event-ID": str(seen[-1]["seq"])})
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert seen[-1]["payload"]["output"] == "Paid."


async def test_shutdown_ends_streams_and_waits_and_cancels_no_run(app, store):
    with command("serve", app, "--store", store, "--port", 0, token="t") as (process, link):
        async with Client(origin(link), "t") as client:
            waiting = asyncio.create_task(client.start("slow", run_id="r"))
            while (await client.get("/runs/r")).status_code == 404:
                pass
            async for event in client.follow("r"):
                if event["type"] == "llm_request":
                    process.terminate()
            assert (await waiting)["status"] == "running"
        assert process.communicate(timeout=30)[1] == ""
    (app.parent / "masks.py").write_text("def mask(text): return text.replace('hello', '***')")
    with command("ui", store, "--run", "r", "--redact", "masks:mask", cwd=app.parent) as (_, link):
        assert "/#/runs/r?token=" in link
        async with Client(origin(link), link.partition("token=")[2]) as client:
            state = await client.read("/runs/r/state")
            assert state["status"] in ("queued", "running") and state["input"]["text"] == "***"


def test_a_bad_command_gets_one_line(app, store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["serve", app, "--store", store, "--port", taken.getsockname()[1]], "cannot listen"),
            (["serve", app, "--store", ":memory:", "--workers", 2], "cannot share"),
            (["ui", app.parent / "none.db"], "no store"),
        ):
            line = [sys.executable, "-m", "callboard", *map(str, arguments)]
            done = subprocess.run(line, capture_output=True, text=True, timeout=60)
            assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


async def test_schemathesis_finds_no_server_error(site, tmp_path):
    run = await site.root.start("shop")
    known = {"path.run_id": run["run_id"], "path.session_id": run["session_id"], "body.agent": "echo"}
    pinned = "\n".join(f'"{name}" = "{value}"' for name, value in known.items())
    # Once with ids that exist, so that it gets past the 404, and once as a user with ids of its own making.
    for token, parameters in (("root", pinned), ("ada", "")):
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"query.wait" = "false"\n{parameters}')
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {token}", "--seed", "1", "--max-examples", "10"),
            *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
            *("--exclude-method", "DELETE" if parameters else "PUT", "--generation-database", "none"),
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        report = (await process.communicate())[0].decode()
        assert process.returncode == 0 and "passed" in report, report
