"""What Temporal adds to a run, and 1,000 runs with side effects on three workers through every kind of fault.

The servers are real, and start on loopback: run scripts/servers.sh install first. Temporal is its development
server, on SQLite. The faults take a few minutes.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import psutil
from lab import options, verdict

sys.path.append(str(Path(__file__).parents[1]))

from callboard import Agent, Runtime
from callboard.cli.benchmark.harness import keep_busy, percentiles
from callboard.testing import ScriptedModel
from tests.cluster.chaos import Fleet, ordeal
from tests.servers import Postgres, Temporal


async def cost(postgres, temporal, through_temporal, seconds):
    """A run of one model call, so that nearly all of the difference is Temporal's."""
    agent = Agent("a", ScriptedModel("ok"))
    address = temporal.address if through_temporal else None
    server = psutil.Process(temporal.process.pid)
    async with Runtime(agent, store=postgres.new_database(), temporal=address) as runtime:

        async def run():
            assert (await runtime.run(agent, "go")).output == "ok"

        await run()
        alone, _ = await keep_busy(run, 1, seconds)
        ours, theirs = time.process_time(), sum(server.cpu_times()[:2])
        many, elapsed = await keep_busy(run, 50, seconds)
        await asyncio.sleep(1)  # the last workflows end after their runs
        ours, theirs = time.process_time() - ours, sum(server.cpu_times()[:2]) - theirs
    print(
        f"{'with' if through_temporal else 'without'} Temporal: {percentiles(alone)['p50_ms']:.1f} ms alone, "
        f"{len(many) / elapsed:.0f} runs/s at 50 at once; CPU a run: worker {ours / len(many) * 1000:.2f} ms"
        + (f", Temporal's server {theirs / len(many) * 1000:.1f} ms" if through_temporal else "")
    )


def main():
    parser = options(__doc__)
    parser.add_argument("--parts", nargs="+", choices=["cost", "faults"], default=["cost", "faults"])
    parser.add_argument("--heartbeat", type=float, default=5, help="the heartbeat timeout, in seconds")
    given = parser.parse_args()
    with Postgres() as postgres, Temporal() as temporal, tempfile.TemporaryDirectory() as folder:
        for through_temporal in (False, True) if "cost" in given.parts else ():
            asyncio.run(cost(postgres, temporal, through_temporal, 1 if given.small else 4))
        if "faults" in given.parts:
            runs = 70 if given.small else 1000
            with Fleet(postgres.new_database(), postgres, temporal, Path(folder), given.heartbeat) as fleet:
                recoveries, unknown = asyncio.run(ordeal(fleet, runs))
            print(f"From a fault to the end of the run that it hit, with a heartbeat timeout of {given.heartbeat:g} s:")
            for fault, seconds in recoveries:
                print(f"  {fault:10}{seconds:6.1f} s")
            charges = [(run_id, part) for run_id, part, _ in fleet.charges()]
            twice = len(charges) - len(set(charges))
            figure = f"{runs} runs completed, {len(charges)} effects, {twice} twice, {unknown} reported as unknown"
            verdict(figure, "all finish, and no effect twice", twice == 0)


if __name__ == "__main__":
    main()
