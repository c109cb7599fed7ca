"""What plug-ins cost: an ask in this process and in a child, a run that uses none, and a stalled observer."""

import asyncio
import itertools
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from callboard import Actor, Agent, Hooks, Runtime, Subprocess, Toolset, handles, serve_stdio
from callboard.cli.benchmark.harness import Setup, keep_busy
from callboard.cli.benchmark.subject import NAME, runtime_for
from callboard.cli.benchmark.workload import lookup
from callboard_protocol.messages.memory import Forget, Recall, Remember, Scope
from callboard_protocol.messages.observer import Observe

WAVE = 100
PLUG_IN_CODE = ("/callboard/plugins/", "/tools/offered.py", "/tools/sources.py", "/tools/mcp", "/wire.py")


class Counting(Actor):
    """A `memory` that only counts, so that the ask itself is what is measured."""

    role = "memory"

    @handles
    def forget(self, message: Forget) -> int:
        return len(message.id or "")

    @handles
    def recall(self, message: Recall) -> tuple[()]:
        return ()

    @handles
    def remember(self, message: Remember) -> None: ...


class Stalled(Actor):
    role = "observer"

    @handles
    async def observe(self, batch: Observe) -> None:
        await self.release.wait()

    async def start(self) -> None:
        self.release = asyncio.Event()


async def asks_a_second(plugin: Actor, at_once: int, seconds: float) -> float:
    async with Runtime(store=":memory:", actors=[plugin]) as runtime:
        ask, scope = runtime.engine.system.ask, Scope(user_id="user")

        async def wave() -> None:
            for _ in range(WAVE):
                if await ask("memory", Forget(scope=scope, id="12345")) != 5:
                    raise AssertionError("a wrong reply")

        rounds, elapsed = await keep_busy(wave, at_once, seconds)
    return len(rounds) * WAVE / elapsed


async def standard_run(runtime: Runtime, setup: Setup, number: int) -> None:
    if (await runtime.run(NAME, setup.work.task(number))).output != setup.work.answer(number):
        raise AssertionError("a wrong answer")


async def calls_a_run(beside_plugins: bool, runs: int) -> tuple[float, int]:
    """Python calls in a run, which unlike time do not vary with load, and how many are in the plug-in system."""
    setup = Setup("callboard.cli.benchmark.subject")
    agents, actors = list(runtime_for(setup).agents.values()), []
    if beside_plugins:
        agents.append(Agent("other", hooks=Hooks(on_input=str.strip)))
        actors.append(Toolset([lookup], agents=["other"]))
    files: Counter[str] = Counter()
    async with Runtime(agents, store=":memory:", actors=actors) as runtime:
        await standard_run(runtime, setup, 0)
        sys.setprofile(lambda frame, event, _: event == "call" and files.update([frame.f_code.co_filename]))
        for number in range(runs):
            await standard_run(runtime, setup, number)
        sys.setprofile(None)
    return files.total() / runs, sum(n for file, n in files.items() if any(part in file for part in PLUG_IN_CODE))


async def runs_a_second(observer: Stalled | None, folder: Path, seconds: float) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as place:
        setup, numbers = Setup("callboard.cli.benchmark.subject", store=f"{place}/runs.db"), itertools.count()
        async with runtime_for(setup, actors=[observer] if observer else []) as runtime:
            # The observer is handed one batch before it stalls, and that is not what is measured.
            await keep_busy(lambda: standard_run(runtime, setup, next(numbers)), 100, 0.2)
            runs, elapsed = await keep_busy(lambda: standard_run(runtime, setup, next(numbers)), 100, seconds)
            if observer:
                observer.release.set()
    return len(runs) / elapsed


def main() -> None:
    from lab import bench_lab, options, peer_lab, verdict
    from venvs import CACHE

    small = options(__doc__).parse_args().small
    seconds, repeats = (0.2, 1) if small else (1.5, 3)
    here = uvloop.run(asks_a_second(Counting(), 10, seconds))
    with bench_lab() as lab:
        ours = lab.measure("asks", at_once=10, seconds=seconds)["asks_per_s"]
        peer = None if small else peer_lab(lab, "autogen").measure("asks", at_once=10, seconds=seconds)["asks_per_s"]
    for what, rate in (("an actor", ours), ("a plug-in, with its replies checked", here)):
        if peer is None:
            print(f"       {rate:,.0f} asks/s to {what}")
        else:
            verdict(f"{rate:,.0f} asks/s to {what}: {rate / peer:.1f}x autogen-core", "20x", rate >= 20 * peer)

    child = Subprocess([sys.executable, __file__, "child"], role="memory")
    piped = uvloop.run(asks_a_second(child, 1000, seconds))
    verdict(f"{piped:,.0f} pipelined asks/s to a Python child", "20,000", piped >= 20_000)

    (alone, first), (beside, second) = (uvloop.run(calls_a_run(flag, 20 if small else 200)) for flag in (False, True))
    verdict(
        f"{alone:,.0f} Python calls a run, {beside:,.0f} beside another agent's hook and toolset,"
        f" {first + second} of them in plug-in code",
        "within 1%, and none",
        beside <= 1.01 * alone and first + second == 0,
    )

    rates: dict[bool, list[float]] = {False: [], True: []}
    for observed in (False, True, True, False) * repeats:
        rates[observed].append(uvloop.run(runs_a_second(Stalled() if observed else None, CACHE, seconds)))
    free, stalled = map(statistics.median, rates.values())
    verdict(f"{stalled:,.0f} runs/s with a stalled observer, {free:,.0f} with none", "95%", stalled >= 0.95 * free)


if __name__ == "__main__":
    serve_stdio(Counting()) if sys.argv[1:] == ["child"] else main()
