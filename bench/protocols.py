"""What the model protocols cost: python bench/protocols.py [runs] [tokens] [length] [turns] [quota]

runs    CPU for the standard run in each protocol, against Chat Completions.
tokens  CPU for a streamed token, beside other frameworks. Each is installed in a venv of its own.
length  CPU for a streamed token in a short stream and in a long one.
turns   CPU for a step in each protocol, at 200 turns against 20.
quota   1,000 runs against a server that enforces a quota.

The server is a separate process on loopback. Repetitions are interleaved and medians reported.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import AsyncExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median

import uvloop

PROTOCOLS = ["openai", "openai-responses", "anthropic", "gemini"]
REPETITIONS = 5
WORD = " word"
FIRST_TOKEN = 0.05
"""Seconds before a stream begins. It then comes as fast as it is read."""
FRAMEWORKS = ["agno", "autogen", "langgraph", "openai-agents", "pydantic-ai"]
PER_SECOND, TOKENS_A_CALL = 200, 100


# The server. A base URL is /JOB/A/B/v1.


def whole_reply(protocol, text, keys):
    usage = {"input_tokens": TOKENS_A_CALL - 10, "output_tokens": 10}
    calls = [(f"call_{key}", {"key": key}) for key in keys]
    if protocol == "openai":
        made = [
            {"id": id, "type": "function", "function": {"name": "lookup", "arguments": json.dumps(arguments)}}
            for id, arguments in calls
        ]
        message = {"role": "assistant", "content": text or None, "tool_calls": made}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if keys else "stop"}
        return {"choices": [choice], "usage": {"prompt_tokens": TOKENS_A_CALL - 10, "completion_tokens": 10}}
    if protocol == "openai-responses":
        output = [
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "lookup", "arguments": json.dumps(a)}
            for id, a in calls
        ] or [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
        return {"status": "completed", "output": output, "usage": usage}
    if protocol == "anthropic":
        uses = [{"type": "tool_use", "id": id, "name": "lookup", "input": arguments} for id, arguments in calls]
        content = uses or [{"type": "text", "text": text}]
        return {"content": content, "stop_reason": "tool_use" if keys else "end_turn", "usage": usage}
    parts = [{"functionCall": {"name": "lookup", "args": arguments}} for _, arguments in calls]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts or [{"text": text}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": TOKENS_A_CALL - 10, "candidatesTokenCount": 10},
    }


def stream_events(protocol, count):
    if protocol == "openai":
        about = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench"}

        def chunk(delta, finish=None):
            return about | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        ending = [chunk({}, "stop"), about | {"choices": [], "usage": usage}]
        return [chunk({"role": "assistant", "content": ""}), *[chunk({"content": WORD})] * count, *ending]
    if protocol == "openai-responses":
        delta = {"type": "response.output_text.delta", "item_id": "msg_1", "output_index": 0, "delta": WORD}
        return [*[delta] * count, {"type": "response.completed", "response": whole_reply(protocol, WORD * count, ())}]
    if protocol == "anthropic":
        return [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORD}}] * count,
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            {"type": "message_stop"},
        ]
    delta = {"candidates": [{"content": {"role": "model", "parts": [{"text": WORD}]}}]}
    return [*[delta] * count, whole_reply(protocol, "", ())]


def plain_response(body, status="200 OK", header=""):
    data = json.dumps(body)
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\n{header}content-length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


@cache
def stream_response(protocol, count):
    """Each event is an HTTP chunk of its own, as providers send them."""
    lines = [json.dumps(event) for event in stream_events(protocol, count)] + ["[DONE]"] * (protocol == "openai")
    chunks = "".join(f"{len(line) + 8:x}\r\ndata: {line}\n\n\r\n" for line in lines)
    head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked"
    return f"{head}\r\n\r\n{chunks}0\r\n\r\n".encode()


@cache
def turn_response(protocol, results, turns, width):
    keys = [f"k{results + n}" for n in range(width)] if results < turns * width else []
    return plain_response(whole_reply(protocol, "" if keys else f"{results} results", keys))


class Provider(asyncio.Protocol):
    admitted = deque()  # noqa: RUF012  (the quota is shared by all connections)
    counts = {"served": 0, "refused": 0, "first": 0, "last": 0}  # noqa: RUF012

    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if found and len(body) >= (int(length[1]) if length else 0):
            self.buffer = b""
            path = head.split(b" ", 2)[1].decode()
            if path.startswith("/stream/"):
                asyncio.get_running_loop().call_later(FIRST_TOKEN, self.transport.write, self.answer(path, body))
            else:
                self.transport.write(self.answer(path, body))

    def answer(self, path, body):
        _, job, a, b, _, endpoint = path.split("/")[:6]
        protocol = {"chat": "openai", "responses": "openai-responses", "messages": "anthropic"}.get(endpoint, "gemini")
        if job == "stream":
            return stream_response(protocol, int(a))
        if job == "quota" and not self.admit():
            return plain_response({"error": {"message": "Rate limit"}}, "429 Too Many Requests", "retry-after: 1\r\n")
        if job == "counts":
            counts = plain_response(self.counts)
            self.counts.update(served=0, refused=0, first=0)
            self.admitted.clear()
            return counts
        return turn_response(protocol, body.count(b"value of "), int(a), int(b))

    def admit(self):
        """No more than `PER_SECOND` in any one second, which is the strictest reading of a limit a minute."""
        now = time.monotonic()
        while self.admitted and self.admitted[0] <= now - 1:
            self.admitted.popleft()
        if len(self.admitted) >= PER_SECOND:
            self.counts["refused"] += 1
            return False
        self.admitted.append(now)
        self.counts.update(served=self.counts["served"] + 1, first=self.counts["first"] or now, last=now)
        return True


async def serve():
    server = await asyncio.get_running_loop().create_server(Provider, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextmanager
def provider():
    with subprocess.Popen([sys.executable, __file__, "--serve"], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


# Streamers. Each gives a function that streams one run and yields its text piece by piece.


def openai_client(url):
    import openai

    return openai.AsyncOpenAI(base_url=url, api_key="none", http_client=openai.DefaultAioHttpClient())


async def callboard_streamer(url, stack, protocol="openai"):
    agent, runtime = await open_runtime(stack, protocol, url)

    async def stream():
        async for event in (await runtime.start(agent, "Go.", stream=True)).events():
            if event.type == "token":
                yield event.payload["text"]

    return stream


async def agno_streamer(url, stack):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    agent = Agent(model=OpenAIChat(id="bench", async_client=openai_client(url)), telemetry=False)

    async def stream():
        async for event in agent.arun("Go.", stream=True):
            yield event.content or ""

    return stream


async def autogen_streamer(url, stack):
    import openai
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.messages import ModelClientStreamingChunkEvent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    info = dict.fromkeys(["vision", "function_calling", "json_output", "structured_output"], False)
    client = OpenAIChatCompletionClient(
        model="bench",
        base_url=url,
        api_key="none",
        model_info=info | {"family": "unknown"},
        http_client=openai.DefaultAioHttpClient(),
    )

    async def stream():
        async for event in AssistantAgent("a", client, model_client_stream=True).run_stream(task="Go."):
            if isinstance(event, ModelClientStreamingChunkEvent):
                yield event.content

    return stream


async def langgraph_streamer(url, stack):
    import openai
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="bench", base_url=url, api_key="none", http_async_client=openai.DefaultAioHttpClient())
    agent = create_agent(model)

    async def stream():
        async for message, _ in agent.astream({"messages": [("user", "Go.")]}, stream_mode="messages"):
            yield message.content

    return stream


async def openai_agents_streamer(url, stack):
    from agents import Agent, OpenAIChatCompletionsModel, Runner

    agent = Agent("a", model=OpenAIChatCompletionsModel("bench", openai_client(url)))

    async def stream():
        async for event in Runner.run_streamed(agent, "Go.").stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return stream


async def pydantic_ai_streamer(url, stack):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("bench", provider=OpenAIProvider(openai_client=openai_client(url))))

    async def stream():
        async with agent.run_stream("Go.") as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text

    return stream


async def token_cost(name, base, count, runs, **options):
    """Microseconds of CPU for a token, from the socket to the caller's loop."""
    async with AsyncExitStack() as stack:
        streamer = globals()[f"{name.replace('-', '_')}_streamer"]
        stream = await streamer(f"{base}/stream/{count}/0/v1", stack, **options)
        for run in range(runs + 1):
            if run == 1:  # the first warms up
                began = time.process_time()
            assert "".join([text async for text in stream()]) == WORD * count
        return (time.process_time() - began) / runs / count * 1e6


# The measurements.


async def lookup(key: str) -> str:
    """Look a key up."""
    return f"value of {key}".ljust(200, ".")


async def open_runtime(stack, protocol, url, **settings):
    from callboard import Agent, Model, Runtime

    agent = Agent("a", model=Model(f"{protocol}:bench", base_url=url, **settings), tools=[lookup], max_steps=300)
    store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "runs.db"
    return agent, await stack.enter_async_context(Runtime([agent], store=store))


async def step_cost(protocol, base, turns, width, runs, at_once):
    """Microseconds of CPU for a model call with its tool calls."""
    async with AsyncExitStack() as stack:
        agent, runtime = await open_runtime(stack, protocol, f"{base}/turns/{turns}/{width}/v1")

        async def work(count):
            for _ in range(count):
                assert (await runtime.run(agent, "Go.")).output == f"{turns * width} results"

        await asyncio.gather(*(work(1) for _ in range(at_once)))
        began = time.process_time()
        await asyncio.gather(*(work(runs // at_once) for _ in range(at_once)))
        return (time.process_time() - began) / runs / (turns + 1) * 1e6


def medians(jobs, repetitions=REPETITIONS):
    samples = [{name: job() for name, job in jobs.items()} for _ in range(repetitions)]
    return {name: median(sample[name] for sample in samples) for name in jobs}


def runs(base):
    cost = medians({p: lambda p=p: 4 * uvloop.run(step_cost(p, base, 3, 3, 500, 100)) for p in PROTOCOLS})
    for protocol in PROTOCOLS:
        print(f"{protocol:18}{cost[protocol]:8.0f} µs a run  {cost[protocol] / cost['openai']:.2f}× Chat")


def tokens(base):
    from venvs import offline_env, python_for  # not at the top, since peers run this file too

    def measure(name, count):
        python = sys.executable if name == "callboard" else python_for(name)
        command = [python, __file__, "--stream", name, base, str(count)]
        done = subprocess.run(command, env=offline_env(), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        return float(done.stdout.split()[-1])

    for count in (1000, 5000):  # each figure includes its share of the run's own cost
        cost = medians({name: partial(measure, name, count) for name in ["callboard", *FRAMEWORKS]}, 3)
        for name, micros in cost.items():
            print(f"{name:18}{micros:8.1f} µs a token of {count:,}  {micros / cost['callboard']:.1f}× Callboard")


def length(base):
    for protocol in PROTOCOLS:
        short, long = medians(
            {
                count: lambda n=count, p=protocol: uvloop.run(token_cost("callboard", base, n, 50_000 // n, protocol=p))
                for count in (2_000, 50_000)
            },
            3,
        ).values()
        print(f"{protocol:18}{short:8.1f} µs a token of 2,000, {long:.1f} of 50,000  {long / short:.2f}×")


def turns(base):
    for protocol in PROTOCOLS:
        few, many = medians(
            {n: lambda n=n, p=protocol: uvloop.run(step_cost(p, base, n, 1, 600 // n, 1)) for n in (20, 200)}, 3
        ).values()
        print(f"{protocol:18}{few:8.0f} µs a step of 20, {many:.0f} of 200  {many / few:.2f}×")


def quota(base):
    import httpx

    async def crowd(settings):
        async with AsyncExitStack() as stack:
            agent, runtime = await open_runtime(stack, "openai", f"{base}/quota/1/1/v1", **settings)
            results = await asyncio.gather(*(runtime.run(agent, "Go.") for _ in range(1000)))
        return sum(result.status == "completed" for result in results)

    for settings in ({"rpm": PER_SECOND * 60}, {"tpm": PER_SECOND * 60 * TOKENS_A_CALL}, {}):
        finished = uvloop.run(crowd(settings))
        seen = httpx.get(f"{base}/counts/0/0/v1/chat", trust_env=False).json()
        used = seen["served"] / (seen["last"] - seen["first"]) / PER_SECOND
        refused = seen["refused"] / (seen["served"] + seen["refused"])
        print(f"{next(iter(settings), 'no limit set'):18}{finished:8} finished, {used:.0%} used, {refused:.1%} 429s")


def main(arguments):
    parts = {part.__name__: part for part in (runs, tokens, length, turns, quota)}
    if arguments[:1] == ["--serve"]:
        uvloop.run(serve())
    elif arguments[:1] == ["--stream"]:
        _, name, base, count = arguments
        print(uvloop.run(token_cost(name, base, int(count), 20_000 // int(count))))
    elif set(arguments) - set(parts):
        sys.exit(__doc__)
    else:
        with provider() as base:
            for name in arguments or parts:
                print(f"\n{name}")
                parts[name](base)


if __name__ == "__main__":
    main(sys.argv[1:])
