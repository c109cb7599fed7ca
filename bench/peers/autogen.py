import contextlib
from dataclasses import dataclass

import openai
from autogen_agentchat.agents import AssistantAgent
from autogen_core import AgentId, FunctionCall, MessageContext, RoutedAgent, SingleThreadedAgentRuntime, rpc
from autogen_core.models import CreateResult, FunctionExecutionResultMessage, RequestUsage
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient
from benchmark.workload import INSTRUCTIONS, lookup

INFO = {
    "vision": False,
    "function_calling": True,
    "json_output": False,
    "structured_output": False,
    "family": "unknown",
}


@contextlib.asynccontextmanager
async def agent(setup):
    class InProcess(OpenAIChatCompletionClient):
        async def create(self, messages, **_):
            turns = [message.content for message in messages if isinstance(message, FunctionExecutionResultMessage)]
            reply = await setup.oracle.reply(messages[1].content, [result.content for turn in turns for result in turn])
            if not isinstance(reply, str):
                reply = [FunctionCall(f"call_{key}", f'{{"key":"{key}"}}', "lookup") for key in reply]
            return CreateResult(finish_reason="stop", content=reply, usage=RequestUsage(100, 20), cached=False)

    model = (OpenAIChatCompletionClient if setup.url else InProcess)(
        model="bench", base_url=setup.url, api_key="none", model_info=INFO, http_client=openai.DefaultAioHttpClient()
    )
    tools = [FunctionTool(lookup, lookup.__doc__)]

    async def run(task):
        # An agent holds its conversation, so each run needs its own.
        built = AssistantAgent("bench", model, tools=tools, system_message=INSTRUCTIONS, max_tool_iterations=100_000)
        return (await built.run(task=task)).messages[-1].content

    yield run


@dataclass
class Number:
    value: int


class Adder(RoutedAgent):
    @rpc
    async def add_one(self, message: Number, ctx: MessageContext) -> Number:
        return Number(message.value + 1)


@contextlib.asynccontextmanager
async def adder():
    runtime, address = SingleThreadedAgentRuntime(), AgentId("adder", "default")
    await Adder.register(runtime, "adder", lambda: Adder("Adds one."))
    runtime.start()

    async def add_one(number):
        return (await runtime.send_message(Number(number), address)).value

    yield add_one
    await runtime.stop()
