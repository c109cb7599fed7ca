"""Helpers for the engine's tests."""

import asyncio

from callboard import Agent, Runtime
from callboard.testing import ScriptedModel
from callboard_protocol.chat import ToolCall


def raw_call(name, arguments="", id=""):
    return ToolCall(id=id, name=name, arguments=arguments)


def agent_with(*script, name="agent", **options):
    return Agent(name, ScriptedModel(*script), **options)


def requests_of(agent):
    return list(agent.models[0].requests)


def results_seen(agent):
    """The tool results in the last request that the agent's model got."""
    return [message.content for message in requests_of(agent)[-1].messages if message.role == "tool"]


async def run_once(agent, text="go", runtime=None, **options):
    async with Runtime([agent], store=":memory:", **(runtime or {})) as opened:
        result = await opened.run(agent, text, **options)
    for request in requests_of(agent) if agent.models else ():
        assert_valid(request.messages)
    return result


async def journal(run):
    return [event async for event in run.events(wait=False)]


async def of_type(run, kind):
    return [event for event in await journal(run) if event.type == kind]


async def until(condition):
    """Wait for something that is bound to happen."""
    async with asyncio.timeout(30):
        while True:
            met = condition()
            if await met if asyncio.iscoroutine(met) else met:
                return
            await asyncio.sleep(0.005)


def assert_valid(messages):
    """Each call has a unique id and exactly one result, straight after it and in call order."""
    waiting, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert waiting and waiting.pop(0) == message.call_id
            continue
        assert not waiting
        assert message.role == "user" or message.calls or message.content.strip()
        for call in message.calls:
            assert call.id and call.id not in seen
            seen.add(call.id)
            waiting.append(call.id)
    assert not waiting
    assert messages[-1].role != "assistant"


class Gate:
    """Lets a test stop a tool or a model half-way."""

    def __init__(self):
        self.entered = 0
        self.inside = 0
        self.peak = 0
        self._open = asyncio.Event()

    async def __call__(self):
        self.entered += 1
        self.inside += 1
        self.peak = max(self.peak, self.inside)
        try:
            await self._open.wait()
        finally:
            self.inside -= 1

    async def reached(self, count=1):
        await until(lambda: self.entered >= count)

    def open(self):
        self._open.set()
