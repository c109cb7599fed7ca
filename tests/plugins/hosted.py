"""Python actors for the tests to run in a child: `hosted.py NAME [ARGUMENT...]`."""

import asyncio
import os
import sys
import time
from pathlib import Path

from callboard import File, ToolContext, ToolError, Toolset, Wrapper, builtin_actor, handles, serve_stdio, tool
from callboard_protocol.messages.llm import Complete


def demo(role, store):
    from callboard.cli.demo import demo_agent

    return builtin_actor(role, [demo_agent(empty_source=True)], store=store)


def probe(role, store=""):
    from callboard.testing import probe_agent

    return builtin_actor(role, [probe_agent()], store=store)


def working_agent():
    """For a child that plays the executor or the model."""
    from callboard import Agent
    from callboard.testing import ScriptedModel, call

    async def work(text: str) -> str:
        return text

    return Agent("worker", ScriptedModel(call("work", text="x"), "one two three"), tools=[work])


def worker(role, store=""):
    return with_pid(builtin_actor(role, [working_agent()], store=store))


def with_pid(actor):
    if "PID_FILE" in os.environ:
        Path(os.environ["PID_FILE"]).write_text(str(os.getpid()))
    return actor


class Shouting(Wrapper):
    role = "llm"

    @handles
    async def complete(self, request: Complete):
        reply = await self.inner(request)
        return reply.model_copy(update={"text": reply.text.upper()})


class Silent(Wrapper):
    """A model that hangs, in the first process that it runs in."""

    role = "llm"

    def __init__(self, flag):
        self.flag = Path(flag)

    @handles
    async def complete(self, request: Complete):
        if not self.flag.exists():
            self.flag.touch()
            await asyncio.Event().wait()
        return await self.inner(request)


def tools():
    def pid() -> int:
        print("this must not reach the pipe")
        return os.getpid()

    def variable(name: str) -> str:
        return os.environ.get(name, "unset")

    @tool(timeout=0.2)
    async def spin() -> None:
        while True:
            pass

    @tool(timeout=0.1)
    def slow(flag: str) -> str:
        while not os.path.exists(flag):
            time.sleep(0.005)
        return "late"

    @tool(approval=lambda arguments: arguments["amount"] > 100)
    async def pay(ctx: ToolContext, amount: int) -> list:
        if amount < 0:
            raise ToolError("The amount is below 0.")
        ctx.progress("half")
        await asyncio.sleep(0)
        return [f"paid {amount}", File(data=bytes(range(256)), media_type="image/png")]

    async def big(size: int, padding: str = "") -> str:
        return "x" * size

    return Toolset([pid, variable, spin, slow, pay, big])


if __name__ == "__main__":
    serve_stdio(globals()[sys.argv[1]](*sys.argv[2:]))
