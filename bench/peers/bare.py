"""The floor: a hand-written loop on aiohttp that stores and checks nothing."""

import asyncio
import contextlib

import aiohttp
import orjson
from benchmark.server import as_message
from benchmark.workload import INSTRUCTIONS, lookup

SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": lookup.__doc__, "parameters": SCHEMA}}]


async def loop(task, complete, call):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task}]
    while calls := (reply := await complete(messages)).get("tool_calls"):
        results = await asyncio.gather(*(call(**orjson.loads(one["function"]["arguments"])) for one in calls))
        messages.append(reply)
        for one, result in zip(calls, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": one["id"], "content": result})
    return reply["content"]


@contextlib.asynccontextmanager
async def agent(setup):
    async def remote(messages):
        body = orjson.dumps({"model": "bench", "messages": messages, "tools": TOOLS})
        async with session.post(f"{setup.url}/chat/completions", data=body) as response:
            return orjson.loads(await response.read())["choices"][0]["message"]

    async def local(messages):
        results = [message["content"] for message in messages if message["role"] == "tool"]
        return as_message(await setup.oracle.reply(messages[1]["content"], results))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield lambda task: loop(task, remote if setup.url else local, lookup)
