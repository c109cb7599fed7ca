import contextlib
import uuid
from typing import TypedDict

import openai
from benchmark.measures import step_rate
from benchmark.workload import INSTRUCTIONS, lookup
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph


@contextlib.asynccontextmanager
async def saver_for(store):
    if store is None:
        yield None
        return
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(store) as saver:
        yield saver


def options(saver):
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 100_000}
    return {"config": config, "durability": "sync" if saver else None}


@contextlib.asynccontextmanager
async def agent(setup):
    class InProcess(BaseChatModel):
        _llm_type = property(lambda self: "bench")

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, *_, **__):
            raise NotImplementedError

        async def _agenerate(self, messages, *_, **__):
            results = [message.content for message in messages if message.type == "tool"]
            reply = await setup.oracle.reply(messages[1].content, results)
            if isinstance(reply, str):
                message = AIMessage(reply)
            else:
                calls = [{"id": f"call_{key}", "name": "lookup", "args": {"key": key}} for key in reply]
                message = AIMessage("", tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

    if setup.url:
        client = openai.DefaultAioHttpClient()
        model = ChatOpenAI(model="bench", base_url=setup.url, api_key="none", http_async_client=client)
    else:
        model = InProcess()
    async with saver_for(setup.store) as saver:
        graph = create_agent(model, [lookup], system_prompt=INSTRUCTIONS, checkpointer=saver)

        async def run(task):
            return (await graph.ainvoke({"messages": [("user", task)]}, **options(saver)))["messages"][-1].content

        yield run


async def run_graph(setup, graph, depth, seconds):
    """Each node has a channel of its own, and reads only those of its dependencies."""

    def channels(title, names):
        return TypedDict(title, dict.fromkeys(["task", *(f"of_{name}" for name in names)], int))

    def node(name):
        async def deepen(state):
            return {f"of_{name}": max((state[f"of_{other}"] for other in graph[name]), default=0) + 1}

        return deepen

    builder = StateGraph(channels("State", graph), output_schema=channels("Output", ["last"]))
    for name, dependencies in graph.items():
        builder.add_node(name, node(name), input_schema=channels(name, dependencies))
        builder.add_edge(dependencies or START, name)
    async with saver_for(setup.store) as saver:
        compiled = builder.compile(checkpointer=saver)

        async def run():
            assert (await compiled.ainvoke({"task": 0}, **options(saver)))["of_last"] == depth

        return await step_rate(run, len(graph), seconds)
