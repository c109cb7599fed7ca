"""The HTTP API and the viewer under load, on loopback.

throughput  The standard run through `callboard serve`, against the same run embedded.
readers     Event streams that reconnect across a kill -9 of the server, and must lose and repeat nothing.
stalled     The memory that a server gains while a reader takes none of a large run's events.
viewer      The time to open a long run and a large store, in Chromium.
"""

import asyncio
import contextlib
import os
import resource
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop
from lab import bench_lab, options, verdict

from callboard.cli.benchmark.harness import Lab, keep_busy
from callboard.cli.benchmark.workload import Work

AT_ONCE = 100
TOKEN = os.urandom(16).hex()
APP = """
import asyncio, os
from callboard import Agent, Model, tool
from callboard.cli.benchmark.workload import INSTRUCTIONS, lookup
from callboard.testing import ScriptedModel, call

async def tick(request):
    await asyncio.sleep(1)
    return "done" if os.path.exists(__file__ + ".stop") else call("lookup", key=str(request.turn))

async def page(number: int) -> str:
    return "x" * 40_000

model = Model("openai:bench", base_url={url!r}, api_key="none")
bench = Agent("bench", model, instructions=INSTRUCTIONS, tools=[lookup])
long = Agent("long", model, instructions=INSTRUCTIONS, tools=[lookup], max_steps=1000)
clock = ScriptedModel(tick, max_concurrency=1000)
ticking = Agent("ticking", clock, tools=[tool(lookup, idempotent=True)], max_steps=99)
bulky = Agent("bulky", ScriptedModel([call("page", number=n) for n in range({pages})], "done"), tools=[page])
"""


class Server(NamedTuple):
    process: subprocess.Popen[str]
    url: str


@contextlib.contextmanager
def serve(lab: Lab, store: str, port: int = 0, pages: int = 1) -> Iterator[Server]:
    app = lab.folder / "bench_app.py"
    app.write_text(APP.format(url=lab.url, pages=pages))
    command = [sys.executable, "-m", "callboard", "serve", app, "--store", lab.folder / store, "--port", str(port)]
    env = os.environ | {"CALLBOARD_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield Server(process, f"http://{urlsplit(process.stdout.readline().split()[3]).netloc}")
        finally:
            process.kill()


def client(server: Server) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {TOKEN}"}
    return aiohttp.ClientSession(server.url, headers=headers, connector=aiohttp.TCPConnector(limit=0))


async def start(session: aiohttp.ClientSession, agent: str, task: str, wait: bool = True) -> Any:
    async with session.post("/runs", json={"agent": agent, "input": task, "wait": wait}) as response:
        response.raise_for_status()
        return await response.json()


async def served_rate(lab: Lab, store: str, seconds: float) -> dict[str, float]:
    work, numbers = Work(), iter(range(10**9))

    async def run() -> None:
        number = next(numbers)
        assert (await start(session, "bench", work.task(number)))["output"] == work.answer(number)

    with serve(lab, store) as server:
        async with client(server) as session:
            await run()
            cpu = psutil.Process(server.process.pid).cpu_times
            before = sum(cpu()[:2])
            durations, elapsed = await keep_busy(run, AT_ONCE, seconds)
            spent = sum(cpu()[:2]) - before
    return {"runs_per_s": len(durations) / elapsed, "cpu_ms": spent / len(durations) * 1000}


async def throughput(lab: Lab, small: bool) -> None:
    seconds, embedded, served = 0.3 if small else 2, [], []
    for turn in range(1 if small else 3):
        embedded.append(lab.measure("throughput", at_once=AT_ONCE, seconds=seconds))
        served.append(await served_rate(lab, f"rate{turn}.db", seconds))
    inside, outside, cpu_inside, cpu_outside = (
        statistics.median(one[name] for one in side) for name in ("runs_per_s", "cpu_ms") for side in (embedded, served)
    )
    print(f"       {cpu_outside:.2f} ms of CPU a run over HTTP, {cpu_inside:.2f} embedded")
    figure = f"{outside:,.0f} runs/s over HTTP, {outside / inside:.0%} of {inside:,.0f} embedded"
    verdict(figure, "at least 60%", outside / inside >= 0.6)


class Reader:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.seen: list[int] = []
        self.ended = False

    async def follow(self, session: aiohttp.ClientSession) -> None:
        """Read until the stream ends or breaks."""
        headers = {"Last-Event-ID": str(self.seen[-1])} if self.seen else {}
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(f"/runs/{self.run_id}/events", headers=headers) as response:
                rest = b""
                async for chunk in response.content.iter_any():
                    *frames, rest = (rest + chunk).split(b"\n\n")
                    for lines in (frame.split(b"\n") for frame in frames if frame.startswith(b"id: ")):
                        self.seen.append(int(lines[0][4:]))
                        self.ended = lines[1] == b"event: run_end"


async def readers(lab: Lab, small: bool) -> None:
    runs, each = (5, 4) if small else (200, 10)
    with serve(lab, "readers.db") as server:
        async with client(server) as session:
            # Connections are opened first, since a busy event loop accepts them slowly.
            for response in await asyncio.gather(*(session.get("/healthz") for _ in range(runs * each))):
                await response.read()
            started = await asyncio.gather(*(start(session, "ticking", "go", wait=False) for _ in range(runs)))
            crowd = [Reader(run["run_id"]) for run in started for _ in range(each)]
            reading = asyncio.gather(*(reader.follow(session) for reader in crowd))
            async with asyncio.timeout(30):
                while min(len(reader.seen) for reader in crowd) < 20:
                    await asyncio.sleep(0.01)
            server.process.kill()
            await reading
    cut = sum(not reader.ended for reader in crowd)
    (lab.folder / "bench_app.py.stop").touch()
    with serve(lab, "readers.db", urlsplit(server.url).port or 0) as server:
        async with client(server) as session, asyncio.timeout(60):
            await asyncio.gather(*(reader.follow(session) for reader in crowd))
            right = 0
            for number, run in enumerate(started):
                state = await (await session.get(f"/runs/{run['run_id']}/state")).json()
                assert state["output"] == "done"
                whole = list(range(1, state["seq"] + 1))
                right += sum(reader.seen == whole for reader in crowd[number * each : (number + 1) * each])
    figure = f"{right:,} of {len(crowd):,} readers got every event once, {cut:,} of them cut off by kill -9"
    verdict(figure, "all", right == cut == len(crowd))


async def stalled(lab: Lab, small: bool) -> None:
    pages = 100 if small else 2500
    with serve(lab, "stalled.db", pages=pages) as server:
        async with client(server) as session:
            run_id = (await start(session, "bulky", "go"))["run_id"]
    with serve(lab, "stalled.db") as server, contextlib.ExitStack() as sockets:
        memory = psutil.Process(server.process.pid).memory_info
        before = memory().rss
        for _ in range(10):
            reader = sockets.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
            request = f"GET /runs/{run_id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
            reader.sendall(request.encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
        await asyncio.sleep(0.5 if small else 3)
        each = (memory().rss - before) / 10 / 1e6
    verdict(f"{each:.1f} MB for each stalled reader of a {pages * 0.04:.0f} MB run", "at most 20 MB", each <= 20)


def multiply(store: Path, run_id: str, copies: int) -> None:
    """Copy one run's rows, since running it so many times would take minutes."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {copies})"
    changed = {"id": "id || i", "root_id": "id || i", "session_id": "session_id || i", "run_id": "run_id || i"}
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        for table, key in (("runs", "id"), ("journal", "run_id")):
            names = [row[1] for row in database.execute(f"PRAGMA table_info({table})") if row[1] != "position"]
            values = ", ".join(changed.get(name, name) for name in names)
            select = f"{numbers} SELECT {values} FROM n CROSS JOIN {table} WHERE {key} = ?"
            database.execute(f"INSERT INTO {table} ({', '.join(names)}) {select}", (run_id,))


async def viewer(lab: Lab, small: bool) -> None:
    from playwright.async_api import async_playwright

    copies, work = (100, Work(turns=5, width=10)) if small else (100_000, Work(turns=204, width=10))
    with serve(lab, "viewer.db") as server:
        async with client(server) as session:
            short = (await start(session, "bench", Work(turns=1, width=1).task(0)))["run_id"]
            long = (await start(session, "long", work.task(1)))["run_id"]
            events = (await (await session.get(f"/runs/{long}/state")).json())["seq"]
    multiply(lab.folder / "viewer.db", short, copies)
    pages = {
        f"a store of {copies:,} runs": ("runs?", "tbody tr"),
        "the same, filtered to one rare agent,": ("runs?agent=long&", "tbody tr"),
        f"a run of {events:,} events": (f"runs/{long}?", ".run:has(h1):has(.row):has(.json)"),
    }
    with serve(lab, "viewer.db") as server:
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            for name, (path, ready) in pages.items():
                times = []
                for _ in range(3):
                    page = await browser.new_page()
                    began = time.perf_counter()
                    await page.goto(f"{server.url}/#/{path}token={TOKEN}", wait_until="commit")
                    await page.wait_for_function(f"() => document.querySelector('{ready}') !== null")
                    times.append(time.perf_counter() - began)
                    await page.close()
                verdict(f"{name} opens in {statistics.median(times):.2f} s", "1 s", statistics.median(times) <= 1)


PARTS = {part.__name__: part for part in (throughput, readers, stalled, viewer)}

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 < most < 10_240 else 10_240, most))
    with bench_lab() as place:
        for chosen in [arguments.only] if arguments.only else PARTS:
            uvloop.run(PARTS[chosen](place, arguments.small))
