"""Runs with side effects on three real workers, in waves, with one fault in the middle of each wave."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from callboard import Agent, Runtime
from callboard.testing import ScriptedModel

EVERY_FAULT = ("kill", "freeze", "kill", "postgres", "kill", "temporal")
WAVE_PATIENCE = 150


class Fleet:
    def __init__(self, store, postgres, temporal, folder, heartbeat):
        self.store, self.servers = store, {"postgres": postgres, "temporal": temporal}
        self.effects, self.log = folder / "effects", folder / "workers.log"
        self.effects.touch()
        self._settings = {"EFFECTS": str(self.effects), "TEMPORAL": temporal.address, "HEARTBEAT": str(heartbeat)}
        self.workers, self._hired = {}, 0

    def __enter__(self):
        for _ in range(3):
            self.hire()
        return self

    def __exit__(self, *_):
        for worker in self.workers.values():
            worker.kill()
            worker.wait()

    def hire(self):
        app = Path(__file__).with_name("fleet_app.py")
        command = [sys.executable, "-m", "callboard", "worker", app, "--store", self.store]
        with self.log.open("a") as log:
            worker = subprocess.Popen(command, env=os.environ | self._settings, stdout=log, stderr=log)
        self.workers[worker.pid] = worker
        self._hired += 1

    async def ready(self):
        while (log := self.log.read_text()).count("Working for") < self._hired:
            assert all(worker.poll() is None for worker in self.workers.values()), log[-3000:]
            await asyncio.sleep(0.05)

    def charges(self):
        return [line.split() for line in self.effects.read_text().split("\n")[:-1]]

    async def next_charge(self):
        """The run and the worker of a call that is under way right now."""
        before = len(self.charges())
        while len(charges := self.charges()) == before:
            await asyncio.sleep(0.01)
        return charges[-1][0], self.workers[int(charges[-1][2])]

    async def strike(self, fault, runtime):
        """Gives the seconds until the run that was hit had finished."""
        run_id, worker = await self.next_charge()
        began = time.monotonic()
        if fault in self.servers:
            await asyncio.to_thread(self.servers[fault].restart)
        else:
            worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        await (await runtime.get(run_id)).result()
        seconds = time.monotonic() - began
        if fault == "freeze":
            worker.send_signal(signal.SIGCONT)
        elif fault == "kill":
            self.workers.pop(worker.pid).wait()
            self.hire()
        return seconds


async def ordeal(fleet, runs, faults=EVERY_FAULT):
    """Checks every run, and gives each fault's recovery time and the number of calls whose outcome is unknown."""
    recoveries, results = [], []
    async with Runtime(Agent("billing", ScriptedModel()), store=fleet.store, worker=False) as runtime:
        for number, fault in enumerate([*faults, None]):
            async with asyncio.timeout(WAVE_PATIENCE):
                await fleet.ready()
                striking = fault and asyncio.ensure_future(fleet.strike(fault, runtime))
                names = [f"run{n}" for n in range(number, runs, len(faults) + 1)]
                wave = await asyncio.gather(*(runtime.start("billing", "go", run_id=name) for name in names))
                if striking:
                    recoveries.append((fault, await striking))
                results += await asyncio.gather(*(run.result() for run in wave))
    for worker in fleet.workers.values():
        assert worker.poll() is None, fleet.log.read_text()[-3000:]
        worker.terminate()
    assert [worker.wait(40) for worker in fleet.workers.values()] == [0] * 3, fleet.log.read_text()[-3000:]
    effects = Counter((run_id, part) for run_id, part, _ in fleet.charges())
    assert Counter(result.status for result in results) == {"completed": runs}
    assert set(effects.values()) == {1}, "an effect happened twice"
    for result in results:
        assert int(result.output) <= effects[result.run_id, "1"] + effects[result.run_id, "2"]
    return recoveries, sum(2 - int(result.output) for result in results)
