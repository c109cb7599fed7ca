"""The workload on Callboard, with default settings unless the work itself would pass a limit."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from callboard import Actor, Agent, LocalModel, Model, Runtime, handles
from callboard.kernel import System
from callboard.spec.model import Emit
from callboard_protocol.base import Message
from callboard_protocol.chat import Reply, ToolCall
from callboard_protocol.messages.llm import Complete

from .harness import MeasurementFailed, Runner, Setup
from .workload import INSTRUCTIONS, Oracle, lookup

NAME = "bench"
DEFAULT_MAX_RUNS = 1000


class InProcess(LocalModel):
    def __init__(self, oracle: Oracle, **settings: Any) -> None:
        super().__init__("local:bench", **settings)
        self._oracle = oracle

    async def complete(self, request: Complete, emit: Emit) -> Reply:
        results = [message.content for message in request.messages if message.role == "tool"]
        reply = await self._oracle.reply(request.messages[0].content, results)
        if isinstance(reply, str):
            return Reply(text=reply)
        calls = [ToolCall(id=f"call_{key}", name="lookup", arguments=f'{{"key":"{key}"}}') for key in reply]
        return Reply(calls=tuple(calls), finish="tool_calls")


def runtime_for(setup: Setup, **options: Any) -> Runtime:
    at_once = max(setup.at_once, DEFAULT_MAX_RUNS)
    if setup.url is None:
        model: Model = InProcess(setup.oracle, max_concurrency=at_once)
    else:
        model = Model("openai:bench", base_url=setup.url, api_key="none")
    definition = Agent(NAME, model, instructions=INSTRUCTIONS, tools=[lookup], max_steps=max(setup.work.turns + 1, 25))
    return Runtime([definition], store=setup.store or ":memory:", max_runs=at_once, **options)


@contextlib.asynccontextmanager
async def agent(setup: Setup) -> AsyncIterator[Runner]:
    async def plain(task: str) -> str:
        answer: str = (await runtime.run(NAME, task)).output
        return answer

    async def streamed(task: str) -> str:
        run = await runtime.start(NAME, task, stream=True)
        tokens = "".join([event.payload["text"] async for event in run.events() if event.type == "token"])
        answer: str = (await run.result()).output
        if not answer.endswith(tokens):  # a reader misses the tokens from before it joined
            raise MeasurementFailed(f"the tokens {tokens!r} are not those of the answer {answer!r}")
        return answer

    async with runtime_for(setup) as runtime:
        yield streamed if setup.stream else plain


class AddOne(Message[int]):
    tag = "bench.add_one"

    number: int


class Adder(Actor):
    role = "adder"

    @handles
    def add_one(self, message: AddOne) -> int:
        return message.number + 1


@contextlib.asynccontextmanager
async def adder() -> AsyncIterator[Callable[[int], Awaitable[int]]]:
    system = System(on_failure=print)
    await system.start(Adder())
    yield lambda number: system.ask("adder", AddOne(number=number))
    await system.stop()
