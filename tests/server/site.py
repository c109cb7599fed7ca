"""A shop's agents, and real servers on loopback to reach them through."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx
import uvicorn
from httpx_sse import aconnect_sse

from callboard import Agent, File, Plan, Step, ToolError, tool
from callboard.server import Caller
from callboard.testing import ScriptedModel, call
from tests.support import until

SECRET = "INTERNAL"
"""In every prompt, tool argument, tool result and error that an owner must not read."""
CALLERS = {"ada": "ada", "bob": "bob", "mia": Caller("mia", "approver"), "root": Caller(None, "operator")}


async def authenticate(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def agents():
    @tool(idempotent=True)
    async def ledger(key: str):
        return [f"{SECRET} balance", File(data=f"{SECRET} statement".encode(), media_type="text/html")]

    @tool(approval=True)
    async def refund(note: str, amount: int):
        return f"{SECRET} receipt"

    async def broken():
        raise ToolError(f"{SECRET} fault")

    helper = Agent("helper", ScriptedModel(f"{SECRET} advice"), instructions=f"{SECRET} helper")
    script = [call("ledger", key=SECRET), call("helper", input=SECRET)], call("refund", note=SECRET, amount=5), "Done."
    steps = [
        Step(id="think", type="llm", input=SECRET),
        Step(id="tell", type="llm", dependencies=["think"], input="Go"),
    ]
    return [
        Agent("echo", ScriptedModel(lambda request: f"You said {request.messages[-1].content}")),
        Agent("shop", ScriptedModel(*script), instructions=f"{SECRET} policy", tools=[ledger, refund, helper]),
        Agent("planned", ScriptedModel(f"{SECRET} notes", "Fine."), planner=Plan(goal=SECRET, steps=steps)),
        Agent("doomed", tools=[broken], planner=Plan(steps=[Step(id="try", type="tool", tool="broken")])),
    ]


class Client(httpx.AsyncClient):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, trust_env=False, timeout=30, verify=False)

    async def start(self, agent, input="hello", **options):
        response = await self.post("/runs", json={"agent": agent, "input": input, "wait": True, **options})
        assert response.is_success, response.text
        return response.json()

    async def read(self, path, **query):
        response = await self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    async def follow(self, run_id, headers=None, **query):
        async with aconnect_sse(self, "GET", f"/runs/{run_id}/events", params=query, headers=headers or {}) as source:
            async for frame in source.aiter_sse():
                event = json.loads(frame.data)
                assert frame.event == event["type"]
                assert event["seq"] is None or frame.id == str(event["seq"])
                yield event

    async def events(self, run_id, headers=None, **query):
        return [event async for event in self.follow(run_id, headers, **query)]


class Server(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def serving(app):
    """Serve an app in this event loop, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or task.done())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@contextlib.contextmanager
def command(*arguments, token=None, cwd=None):
    """Run `callboard serve` or `ui`, and give the process and the link that it prints."""
    env = os.environ | {"CALLBOARD_TOKEN": token or ""}
    line = [sys.executable, "-m", "callboard", *map(str, arguments)]
    with subprocess.Popen(line, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            notice = process.stdout.readline()
            assert notice.startswith("Callboard is at "), process.stderr.read()
            yield process, notice.split()[3]
        finally:
            process.terminate()
            process.wait(30)
