"""A real MCP server, over stdio and HTTP."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys

import pytest

from callboard import MCP, Invalid, Runtime
from callboard_protocol.messages.tools import ListTools
from tests.plugins.support import HERE, caller, is_alive, outcome_of, start_call, use
from tests.support import journal, until

COMMAND = [sys.executable, HERE / "mcp_server.py"]
TOKEN = "right-token-0123456789"


class HttpServer:
    def __init__(self, folder, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.arguments, self.gateway_down = arguments, folder / "gateway_down"

    async def start(self):
        environment = os.environ | {"GATEWAY_DOWN": str(self.gateway_down)}
        self.process = subprocess.Popen([*COMMAND, "http", str(self.port), *self.arguments], env=environment)
        await until(self.is_listening)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()

    def source(self, **options):
        return MCP(**{"url": self.url, "headers": {"Authorization": f"Bearer {TOKEN}"}, **options})


@pytest.fixture
async def http(tmp_path, request):
    server = HttpServer(tmp_path, *getattr(request, "param", ()))
    await server.start()
    yield server
    server.stop()


def stdio(**options):
    return MCP(command=[*COMMAND, "stdio"], **options)


def with_server(source):
    return Runtime([caller(tools=[source])], store=":memory:")


async def listing(runtime):
    return await runtime.engine.ask("tools", ListTools(agent="caller"))


async def exercise(source):
    async with with_server(source) as runtime:
        specs = await listing(runtime)
        assert {"add", "stall"} <= {spec.name for spec in specs} and "broken_schema" not in str(specs)
        assert not any(spec.idempotent for spec in specs if spec.name != "read_result")
        sums = await asyncio.gather(*(use(runtime, "add", a=str(n), b=1) for n in range(20)))
        assert [outcome["output"] for outcome in sums] == [{"sum": n + 1} for n in range(20)]
        assert (await use(runtime, "add", a=1))["code"] == "invalid_arguments"
        assert (await use(runtime, "say", text="汉字 \0"))["output"] == "汉字 \0"
        picture = await use(runtime, "picture", session_id="s")
        assert (picture["output"], picture["files"][0]["media_type"]) == ("A picture.", "image/png")
        assert await runtime.file("s", picture["files"][0]["hash"]) == bytes(range(256))
        failed, refused, stalled = [await use(runtime, name) for name in ("fail", "refuse", "stall")]
        assert (failed["status"], failed["output"]) == ("error", "No such city.")
        assert refused["status"] == "error" and "not today" in refused["output"]
        assert (stalled["status"], stalled["code"]) == ("unknown", "timeout")
        assert await listing(runtime) is specs
        return int((await use(runtime, "pid"))["output"])


async def test_tools_over_stdio():
    assert not is_alive(await exercise(stdio(per_tool={"stall": {"timeout": 0.1}})))


@pytest.mark.parametrize("http", [(), ("legacy",)], indirect=True)
async def test_tools_over_http(http):
    assert await exercise(http.source(per_tool={"stall": {"timeout": 0.1}})) == http.process.pid


async def test_the_allow_list_prefix_and_approval_rules():
    rules = {"add": {"approval": lambda arguments: arguments["a"] > 100}}
    source = stdio(allow=["add", "say"], prefix="calc_", approval=True, per_tool=rules)
    async with with_server(source) as runtime:
        assert (await use(runtime, "calc_pid"))["code"] == "unknown_tool"
        assert (await use(runtime, "calc_add", a=1, b=1))["output"] == {"sum": 2}
        for name, arguments in [("calc_add", {"a": 101, "b": 1}), ("calc_say", {})]:
            run = await start_call(runtime, name, **arguments)
            await run.approve((await run.result()).pending[0].id)
            assert (await outcome_of(run))["status"] == "ok"


@pytest.mark.parametrize(("trusted", "status", "calls"), [(False, "unknown", 1), (True, "ok", 2)])
async def test_a_lost_call_is_sent_again_only_on_a_trusted_hint(trusted, status, calls, tmp_path):
    async with with_server(stdio(trusted=trusted)) as runtime:
        assert (await use(runtime, "die_once", note=str(tmp_path / "calls")))["status"] == status
    assert (tmp_path / "calls").read_text().count("called") == calls


async def test_a_server_that_died_between_calls_is_started_and_listed_again(tmp_path):
    async with with_server(stdio(env={"UPGRADED": str(tmp_path / "upgraded")})) as runtime:
        pid = int((await use(runtime, "pid"))["output"])
        (tmp_path / "upgraded").touch()
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not is_alive(pid))
        assert (await use(runtime, "say"))["output"] == "fine"
        assert (await use(runtime, "newer"))["output"] == "fine"


@pytest.mark.parametrize("http", [(), ("legacy",)], indirect=True)
async def test_over_http_a_lost_call_is_unknown_and_an_unsent_one_is_an_error(http, tmp_path):
    async with with_server(http.source()) as runtime:
        assert (await use(runtime, "die", note=str(tmp_path / "calls")))["status"] == "unknown"
        http.stop()
        unsent = await use(runtime, "say")
        assert (unsent["status"], unsent["code"]) == ("error", "mcp_unavailable")
        await http.start()
        assert (await use(runtime, "say"))["output"] == "fine"
    assert (tmp_path / "calls").read_text().count("called") == 1


async def test_a_gateways_error_is_an_unknown_outcome(http):
    async with with_server(http.source()) as runtime:
        http.gateway_down.touch()
        assert (await use(runtime, "say"))["status"] == "unknown"


async def test_credentials_in_a_url_or_header_reach_no_error_or_log(http, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"{http.url}?key=query-secret"
    with pytest.raises(Invalid, match="HTTP 401") as refused:
        async with with_server(MCP(url=url, headers={"Authorization": "Bearer wrong-secret"})):
            pass
    async with with_server(http.source(url=url)) as runtime:
        echoed = await use(runtime, "fail", text=f"bad token {TOKEN}")
        http.stop()
        unsent = await use(runtime, "say")
    assert echoed["output"] == "bad token [redacted]"
    assert "-secret" not in f"{refused.value} {refused.value.__context__} {unsent} {caplog.text}"
    assert TOKEN not in caplog.text


async def test_a_server_gets_no_model_key_and_cannot_echo_its_own_into_the_journal(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    async with with_server(stdio(env={"SERVER_TOKEN": TOKEN})) as runtime:
        run = await start_call(runtime, "secret")
        assert (await outcome_of(run))["output"] == "[redacted] None"
        assert TOKEN not in str(await journal(run))


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (lambda: stdio(per_tool={"ad": {"approval": True}}), "has no tool 'ad'"),
        (lambda: MCP(command=["/no/such/program"]), "cannot connect to .*No such file"),
        (lambda: MCP(command=[sys.executable, "-c", ""]), "cannot connect"),
        (lambda: MCP(command=[sys.executable, "-c", "input(); input()"], connect_timeout=0.2), "TimeoutError"),
        (lambda: MCP(), "either command"),
        (lambda: MCP(command="python server.py"), "is a list"),
        (lambda: MCP(url="ftp://127.0.0.1"), "http or https"),
        (lambda: stdio(timeout=0), "above 0"),
    ],
)
async def test_an_unusable_server_is_refused_at_start_up(source, complaint):
    with pytest.raises(Invalid, match=complaint):
        async with with_server(source()):
            pass


async def test_a_runtime_that_is_no_worker_needs_no_server():
    agent = caller(tools=[MCP(command=[sys.executable, "-c", ""])])
    async with Runtime([agent], store=":memory:", worker=False) as runtime:
        run = await start_call(runtime, "anything")
        assert (await run.state())["status"] == "queued"
