"""Large inputs beside ones a tenth their size, through Python and the command line.

The command line loads this same file as its app, with the size in BENCH_SIZE. The slow disk needs Linux and cc.
"""

import contextlib
import os
import sqlite3
import statistics
import subprocess
import sys
import time
from dataclasses import replace

from lab import bench_lab, options, verdict

from callboard import Agent, Model, Runtime, tool
from callboard.cli.benchmark.workload import Work, lookup

SIZE = int(os.environ.get("BENCH_SIZE", 0))
WORK = Work(turns=1, width=1)
SEED = "seed-run"
SLOW_SYNC = """
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int file) { usleep(5000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(5000); return syscall(SYS_fdatasync, file); }
"""


async def padded(key: str) -> str:
    """Look up the value of a key."""
    return (await lookup(key)).ljust(SIZE, "y")


async def spare(city: str, days: int = 1, units: str = "metric") -> str:
    """A tool that is offered and never called."""
    raise NotImplementedError


def agent_for(case):
    tools = [tool(padded, name="lookup") if case == "result" else lookup]
    tools += (tool(spare, name=f"spare_{number}") for number in range(SIZE - 1 if case == "tools" else 0))
    return Agent("large", Model("openai:bench", base_url=os.environ.get("BENCH_URL"), api_key="none"), tools=tools)


agent = agent_for(os.environ.get("BENCH_CASE"))


async def through_python(setup, session):
    """The median time for a run, and for reading one back."""
    runs, reads = [], []
    async with Runtime([agent], store=setup.store) as runtime:
        if session:
            history = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n}. " * 10} for n in range(SIZE)]
            await runtime.import_messages(session, history)
        for number in range(9):
            began = time.perf_counter()
            result = await runtime.run(agent, WORK.task(number), session_id=session)
            ran = time.perf_counter()
            assert result.output == WORK.answer(number)
            assert (await (await runtime.get((await runtime.runs())[0].id)).state())["output"] == result.output
            runs.append(ran - began)
            reads.append(time.perf_counter() - ran)
    return {"Python run": statistics.median(runs) * 1000, "Python read": statistics.median(reads) * 1000}


def command(lab, store, *arguments):
    began = time.perf_counter()
    words = [sys.executable, "-m", "callboard", *arguments, "--store", store]
    output = subprocess.run(words, env=lab.env, check=True, capture_output=True, text=True).stdout
    return (time.perf_counter() - began) * 1000, output


def through_cli(lab, store, session):
    more = ["--session", session] if session else []
    timings = {}
    for arguments in (["run", __file__, WORK.task(0), "--run-id", "cli", *more], ["trace", "cli"], ["runs"]):
        timings[f"CLI {arguments[0]}"], output = command(lab, store, *arguments)
        assert ("completed" if arguments == ["runs"] else WORK.answer(0)) in output
    return timings


def fill(lab, store, count):
    """Copy one real run under new ids, since running a million would take far longer than reading them."""
    command(lab, store, "run", __file__, Work(turns=0).task(0), "--run-id", SEED, "--session", SEED)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        for table in ("runs", "journal"):
            columns = {row[1]: row[2] for row in database.execute(f"PRAGMA table_info({table})") if not row[5]}
            renamed = f"replace({{}}, '{SEED}', printf('old-%07d', n))"
            values = ", ".join(renamed.format(name) if kind == "TEXT" else name for name, kind in columns.items())
            database.execute(
                f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}),"
                f" seed AS MATERIALIZED (SELECT * FROM {table})"
                f" INSERT INTO {table} ({', '.join(columns)}) SELECT {values} FROM numbers CROSS JOIN seed"
            )


def timings(lab, case, size):
    lab = replace(lab, env=os.environ | {"BENCH_CASE": case, "BENCH_SIZE": str(size), "BENCH_URL": lab.url})
    store, session = lab.folder / f"{case}-{size}.db", "chat" if case == "session" else None
    if case == "store":
        fill(lab, store, size)
    return lab.measure("large:through_python", store=store, session=session) | through_cli(lab, store, session)


def slow_disk(lab, seconds):
    library = lab.folder / "slow.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"], input=SLOW_SYNC, text=True, check=True)
    slow = replace(lab, env=os.environ | {"LD_PRELOAD": str(library), "BENCH_URL": lab.url})
    for at_once in (1, 100, 1000):
        usual, got = (one.measure("throughput", at_once=at_once, seconds=seconds) for one in (lab, slow))
        figure = (
            f"5 ms commits, {at_once:,} at once: {got['runs_per_s']:,.0f} runs/s against {usual['runs_per_s']:,.0f},"
            f" p50 {got['p50_ms']:,.0f} ms, {got['commits']:.2f} commits a run"
        )
        if at_once == 1:  # the start, the end, and before and after each turn's tools
            verdict(figure, "at most 9 commits", got["commits"] <= 9)
        else:
            verdict(figure, "at least half as many", got["runs_per_s"] >= usual["runs_per_s"] / 2)
    print("      ", ", ".join(f"{k} {ms:,.0f} ms" for k, ms in through_cli(slow, lab.folder / "slow.db", None).items()))


CASES = {
    "result": ("bytes in a result", 1_000_000, 12),
    "tools": ("tools", 200, 12),
    "session": ("messages in a session", 1000, 12),
    "store": ("runs in the store", 1_000_000, 2),
}
"""What grows, its large size, and how many times longer than at a tenth of that anything may take."""

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "disk"], default=[*CASES, "disk"])
    given = parser.parse_args()
    with bench_lab() as lab:
        for case in filter(CASES.__contains__, given.only):
            what, size, allowed = CASES[case]
            size //= 10 if given.small else 1
            usual, large = timings(lab, case, size // 10), timings(lab, case, size)
            for name, ms in large.items():
                figure = f"{size:,} {what}, {name}: {ms:,.1f} ms against {usual[name]:,.1f} at a tenth"
                verdict(figure, f"at most {allowed}×", ms <= allowed * usual[name])
        if "disk" in given.only:
            slow_disk(lab, 0 if given.small else 2)
