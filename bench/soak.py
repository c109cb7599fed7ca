"""Four workers share one file and are killed at random, while their tools append to a ledger.

The model pays again whenever it is told that an outcome is unknown, as real ones do. This process is the
operator: it answers each held call from the ledger, and resumes runs that paused after repeated crashes.
So every payment must be in the ledger exactly once.
"""

import asyncio
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from lab import options, verdict

from callboard import Agent, Runtime, tool
from callboard.testing import ScriptedModel, call

BATCHES = ("abc", "d", "ef")
WORKERS = 4
CLIENTS = 4
PATIENCE = 120


def append(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().split()


def payer(folder):
    async def pay(key: str) -> str:
        await asyncio.sleep(random.uniform(0, 0.03))
        append(folder / "ledger", key)
        await asyncio.sleep(random.uniform(0, 0.03))
        return f"paid {key}"

    @tool(idempotent=True)
    async def balance() -> int:
        await asyncio.sleep(random.uniform(0, 0.03))
        return 0

    async def reply(request):
        await asyncio.sleep(random.uniform(0, 0.03))
        told = {message.content for message in request.messages}
        for batch in BATCHES:
            if owed := [key for item in batch if f"paid {(key := f'{request.run_id}/{item}')}" not in told]:
                return [call("balance"), *(call("pay", key=key) for key in owed)]
        return "all paid"

    return Agent("payer", ScriptedModel(reply), tools=[pay, balance], max_steps=100, max_repeats=None)


def work(folder):
    async def client(runtime):
        while not (folder / "enough").exists():
            run = await runtime.start("payer", "Pay everything.")
            append(folder / "acknowledged", run.id)
            await run.result()

    async def serve():
        async with Runtime([payer(folder)], store=folder / "runs.db") as runtime, asyncio.TaskGroup() as clients:
            for _ in range(CLIENTS):
                clients.create_task(client(runtime))
            await asyncio.to_thread(multiprocessing.parent_process().join)
            os._exit(0)

    asyncio.run(serve())


async def operate(runtime, folder, tally):
    async def settle(run_id):
        run = await runtime.get(run_id)
        state = await run.state()
        if state["status"] != "paused":
            return
        paid = set(lines(folder / "ledger"))
        for held in state["pending"]:
            if (key := held["arguments"]["key"]) in paid:
                await run.resolve(held["id"], f"paid {key}")
                tally["second payments prevented"] += 1
            else:
                await run.approve(held["id"])
                tally["calls approved"] += 1
        if not state["pending"]:
            await run.resume()
            tally[f"resumed after {state['error']['code']}"] += 1

    while True:
        await asyncio.gather(*(settle(row.id) for row in await runtime.runs(status="paused")))
        await asyncio.sleep(0.05)


async def audit(runtime, folder, tally):
    """The faults found, by kind."""
    faults = {"acknowledged runs unfinished": [], "effects twice": [], "effects missing": [], "gaps in a seq": []}
    ledger, finished, before = Counter(lines(folder / "ledger")), set(), None
    while rows := await runtime.runs(limit=1000, before=before):
        before = rows[-1].id
        for row in rows:
            run = await runtime.get(row.id)
            async with asyncio.timeout(PATIENCE):
                events, state = [event async for event in run.events(wait=False)], await run.state()
            if [event.seq for event in events] != list(range(1, state["seq"] + 1)):
                faults["gaps in a seq"].append(row.id)
            if state["output"] == "all paid":
                finished.add(row.id)
            faults["effects missing"] += (key for item in "".join(BATCHES) if (key := f"{row.id}/{item}") not in ledger)
            tally.update(runs=1, recoveries=sum(event.type == "recovered" for event in events))
            tally["unknown outcomes"] += len(state["unknown"])
    faults["acknowledged runs unfinished"] = list(set(lines(folder / "acknowledged")) - finished)
    faults["effects twice"] = [key for key, count in ledger.items() if count > 1]
    tally["effects"] = ledger.total()
    return faults


async def soak(folder, kills, chance):
    # Workers are forked from a process that has done the imports, so they die at work and not while loading.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["callboard.testing", "lab"])

    def hire():
        worker = processes.Process(target=work, args=[folder], daemon=True)
        worker.start()
        return worker

    def fire(worker):
        worker.kill()
        worker.join()
        if worker.exitcode != -9:
            died.append(worker.exitcode)

    tally, died = Counter(), []
    async with Runtime(store=folder / "runs.db", worker=False) as runtime, asyncio.TaskGroup() as background:
        operator = background.create_task(operate(runtime, folder, tally))
        workers = [hire() for _ in range(WORKERS)]
        for _ in range(kills):
            await asyncio.sleep(chance.uniform(0.02, 0.4))
            fire(workers.pop(chance.randrange(WORKERS)))
            workers.append(hire())
        (folder / "enough").touch()
        await asyncio.sleep(1)
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and await unfinished(runtime):
            await asyncio.sleep(0.2)
        operator.cancel()
        for worker in workers:
            fire(worker)
        faults = await audit(runtime, folder, tally)
    return tally, faults | {"workers that died by themselves": died}


async def unfinished(runtime):
    # Twice, since a run can move between two of the questions.
    return any([await runtime.runs(status=status, limit=1) for status in ("paused", "queued", "running") * 2])


def main():
    parser = options(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    kills = 10 if given.small else 200
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("ledger", "acknowledged"):
            (folder / file).touch()
        tally, faults = asyncio.run(soak(folder, kills, random.Random(given.seed)))
        print(f"{kills} kills of {WORKERS} workers: {json.dumps(tally)}")
        verdict(f"{tally['recoveries']} recoveries", "some, or nothing was tested", tally["recoveries"] > 0)
        for kind, found in faults.items():
            verdict(f"{len(found)} {kind} {found[:3] or ''}".strip(), "none", not found)
        if any(faults.values()):
            sys.exit(f"The store and the ledger are kept in {folder.rename(f'{name}-kept')}")


if __name__ == "__main__":
    main()
