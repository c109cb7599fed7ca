import contextlib

from benchmark.workload import INSTRUCTIONS, lookup
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage, UsageLimits

from . import openai_client


@contextlib.asynccontextmanager
async def agent(setup):
    async def in_process(messages, _):
        results = [part.content for message in messages for part in message.parts if part.part_kind == "tool-return"]
        reply = await setup.oracle.reply(messages[0].parts[0].content, results)
        if isinstance(reply, str):
            parts = [TextPart(reply)]
        else:
            parts = [ToolCallPart("lookup", {"key": key}, f"call_{key}") for key in reply]
        # Given a usage, it does not spend time estimating one.
        return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=20))

    if setup.url:
        model = OpenAIChatModel("bench", provider=OpenAIProvider(openai_client=openai_client(setup.url)))
    else:
        model = FunctionModel(in_process)
    built = Agent(model, instructions=INSTRUCTIONS, tools=[lookup])

    async def run(task):
        return (await built.run(task, usage_limits=UsageLimits(request_limit=None))).output

    yield run
