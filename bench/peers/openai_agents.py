import contextlib
import uuid

from agents import Agent, Model, ModelResponse, OpenAIChatCompletionsModel, Runner, SQLiteSession, Usage, function_tool
from benchmark.workload import INSTRUCTIONS, lookup
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from . import openai_client


@contextlib.asynccontextmanager
async def agent(setup):
    class InProcess(Model):
        async def get_response(self, system_instructions, input, *_, **__):
            results = [item["output"] for item in input if item.get("type") == "function_call_output"]
            reply = await setup.oracle.reply(input[0]["content"], results)
            if isinstance(reply, str):
                text = [ResponseOutputText(type="output_text", text=reply, annotations=[])]
                output = [
                    ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=text)
                ]
            else:
                call = {"type": "function_call", "name": "lookup"}
                output = [
                    ResponseFunctionToolCall(**call, call_id=key, arguments=f'{{"key":"{key}"}}') for key in reply
                ]
            return ModelResponse(output=output, usage=Usage(), response_id=None)

        def stream_response(self, *_, **__):
            raise NotImplementedError

    model = OpenAIChatCompletionsModel("bench", openai_client(setup.url)) if setup.url else InProcess()
    built = Agent(name="bench", instructions=INSTRUCTIONS, model=model, tools=[function_tool(lookup)])

    async def run(task):
        # A session keeps the conversation and cannot resume a run, so it counts only for the size of the store.
        session = SQLiteSession(uuid.uuid4().hex, setup.store) if setup.store else None
        return (await Runner.run(built, task, max_turns=100_000, session=session)).final_output

    yield run
