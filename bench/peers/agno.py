import contextlib
import uuid

import openai
from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.models.response import ModelResponse
from benchmark.server import as_message
from benchmark.workload import INSTRUCTIONS, lookup


@contextlib.asynccontextmanager
async def agent(setup):
    class InProcess(OpenAIChat):
        async def ainvoke(self, messages, **_):
            task = next(message.content for message in messages if message.role == "user")
            results = [message.content for message in messages if message.role == "tool"]
            reply = as_message(await setup.oracle.reply(task, results))
            return ModelResponse(role="assistant", content=reply["content"], tool_calls=reply.get("tool_calls", []))

    if setup.url:
        model = OpenAIChat(id="bench", base_url=setup.url, api_key="none", http_client=openai.DefaultAioHttpClient())
    else:
        model = InProcess(id="bench")
    storage = {}
    if setup.store:
        from agno.db.sqlite import SqliteDb

        storage = {"db": SqliteDb(db_file=setup.store), "checkpoint": "tool-batch"}
    built = Agent(model=model, instructions=INSTRUCTIONS, tools=[lookup], telemetry=False, **storage)

    async def run(task):
        return (await built.arun(task, session_id=uuid.uuid4().hex)).content

    yield run
