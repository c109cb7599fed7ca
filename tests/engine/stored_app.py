"""Agents and scenes for the store's tests, which play them in processes of their own."""

import asyncio
import os
import resource
import signal
import sys
from pathlib import Path

from callboard import Agent, Plan, Runtime, Step, StoreError, ToolError, tool
from callboard.testing import ScriptedModel, call

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.db"
FIXTURE_RUNS = {"plain": "completed", "planned": "completed", "paused": "paused", "failed": "failed"}


def shop(ledger, then=None):
    """It calls the tools that its input names, and pays again if a payment's outcome is unknown."""

    def recording(name, **options):
        async def act():
            with open(ledger, "a") as file:
                print(name, file=file)
            return await then(name) if then else name

        return tool(act, name=name, **options)

    def reply(request):
        last = request.messages[-1]
        if last.role == "user":
            return [call(name) for name in last.content.split()]
        return call("pay") if any("unknown" in message.content for message in request.messages[-3:]) else "done"

    tools = [
        recording("email"),
        recording("pay"),
        recording("look", idempotent=True),
        recording("refund", approval=True),
    ]
    return Agent("shop", ScriptedModel(reply), tools=tools)


def fixture_agents(ledger):
    def broken():
        raise ToolError("no")

    def planner(request):
        first = Step(id="a", type="tool", tool="broken") if request.version == 1 else Step(id="a", type="llm")
        return Plan(goal="Try twice.", steps=[first])

    store = shop(ledger)
    boss = Agent("boss", ScriptedModel(call("shop", input="refund"), "done"), tools=[store])
    return [store, boss, Agent("planner", ScriptedModel("ok"), tools=[broken], planner=planner), Agent("mute")]


async def fixture(store, ledger):
    async with Runtime(fixture_agents(ledger), store=store) as runtime:
        history = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "older"}]
        await runtime.import_messages("chat", history, user_id="ann")
        await runtime.memory.remember("Likes tea.", user_id="ann")
        await runtime.run("shop", "look", run_id="plain", session_id="chat", user_id="ann")
        for agent, run_id in (("planner", "planned"), ("boss", "paused"), ("mute", "failed")):
            await runtime.run(agent, "go", run_id=run_id)


async def hang(store, ledger):
    async def then(name):
        return name if name == "email" else await asyncio.Future()

    async with Runtime([shop(ledger, then)], store=store) as runtime:
        await runtime.run("shop", "email pay look", run_id="order")


async def die(store, ledger):
    async with Runtime([shop(ledger, lambda _: os.kill(os.getpid(), signal.SIGKILL))], store=store) as runtime:
        print((await runtime.run("shop", "look", run_id="look")).error)


async def die_in_deps(store, ledger):
    async with Runtime([shop(ledger)], store=store, deps=lambda: os.kill(os.getpid(), signal.SIGKILL)) as runtime:
        print((await runtime.run("shop", "look", run_id="look")).error)


async def busy(store, ledger):
    async with Runtime([shop(ledger)], store=store) as runtime:
        sessions = ["shared"] * 10 + [None] * 20
        await asyncio.gather(*(runtime.run("shop", "look", session_id=session) for session in sessions))


async def read_only(store, ledger):
    async with Runtime(store=f"{store}.other"):  # loads every module while they can still be read
        pass
    if os.getuid() == 0:  # file modes do not bind root
        os.setuid(65534)
    try:
        await Runtime(store=store).__aenter__()
    except StoreError as error:
        print(error)


async def full(store, ledger):
    def allow(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    async def fill_the_disk(name):
        allow(100)
        filled.set()
        return name

    filled = asyncio.Event()
    async with Runtime([shop(ledger, fill_the_disk)], store=store) as runtime:
        run = await runtime.start("shop", "pay")
        await filled.wait()
        for word, attempt in (("refused", runtime.start("shop", "pay")), ("stalled", run.result())):
            try:
                await attempt
            except StoreError as error:
                print(word if "full" in str(error) else error)
        allow(resource.RLIM_INFINITY)
        print((await run.result()).output)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
