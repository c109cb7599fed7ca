"""A scripted provider on loopback, and each protocol's simplest replies."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httpx
from aiohttp import web

from callboard import Agent, Model, Runtime, Tool

PROTOCOLS = ["openai", "openai-responses", "anthropic", "gemini"]


@dataclass
class Seen:
    path: str
    headers: dict
    raw: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def body(self):
        return json.loads(self.raw)


class Server:
    """Gives its `answers` in order, and then says "done"."""

    def __init__(self):
        self.answers = []
        self.seen = []
        self.url = ""

    def model(self, prefix="openai", name="test", **settings):
        return Model(f"{prefix}:{name}", **{"base_url": self.url, "retries": 0, **settings})

    async def handle(self, request):
        seen = Seen(request.raw_path, {k.lower(): v for k, v in request.headers.items()}, await request.read())
        self.seen.append(seen)
        answer = self.answers.pop(0) if self.answers else say("done")
        return await answer(request, seen)


@asynccontextmanager
async def serve(ssl_context=None):
    server = Server()
    runner = web.ServerRunner(
        web.Server(server.handle, access_log=None, handler_cancellation=True), shutdown_timeout=0.1
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context, backlog=1024).start()
    server.url = f"http{'s' if ssl_context else ''}://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()


def raw(body, status=200, **headers):
    text = body if isinstance(body, str | bytes) else json.dumps(body)

    async def answer(request, seen):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return web.Response(body=text, status=status, headers=named)

    return answer


def say(text="", calls=()):
    """A reply in whichever protocol and mode was asked for. A call is (id, name, arguments)."""

    async def answer(request, seen):
        return web.Response(body=reply_to(seen.path, seen.body, text, calls))

    return answer


def hang(start=""):
    """Sends `start` and falls silent. Its `left` event is set when the client disconnects."""

    async def answer(request, seen):
        try:
            if start:
                response = web.StreamResponse()
                await response.prepare(request)
                await response.write(start.encode())
            answer.reached.set()
            await asyncio.Event().wait()
        finally:
            answer.left.set()

    answer.reached, answer.left = asyncio.Event(), asyncio.Event()
    return answer


def mocked(*replies):
    """A client that reaches no network, and the requests that it was given. A reply is (text, calls)."""
    seen, script = [], list(replies)

    def handle(request):
        seen.append(Seen(str(request.url), dict(request.headers), request.content))
        text, calls = script.pop(0) if script else ("done", ())
        return httpx.Response(200, text=reply_to(str(request.url), seen[-1].body, text, calls))

    return httpx.AsyncClient(transport=httpx.MockTransport(handle)), seen


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def protocol_of(path):
    marks = {"/chat/": "openai", "/responses": "openai-responses", "/messages": "anthropic", "Content": "gemini"}
    return next(protocol for mark, protocol in marks.items() if mark in path)


def reply_to(path, request, text, calls=()):
    whole, events = REPLIES[protocol_of(path)](text, calls)
    return sse(*events) if request.get("stream") or "alt=sse" in path else json.dumps(whole)


def _chat(text, calls):
    made = [
        {"index": n, "id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for n, (id, name, args) in enumerate(calls)
    ]
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 40}}
    finish = "tool_calls" if calls else "stop"
    whole = {"choices": [{"message": {"content": text, "tool_calls": made}, "finish_reason": finish}]}
    events = [*(chunk(content=c) for c in text), chunk(finish, tool_calls=made), {"usage": usage}, "[DONE]"]
    return whole | {"usage": usage}, events


def _responses(text, calls):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}] if text else []
    output += [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(args)}
        for id, name, args in calls
    ]
    usage = {"input_tokens": 100, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 40}}
    whole = {"status": "completed", "output": output, "usage": usage}
    deltas = [{"type": "response.output_text.delta", "delta": c} for c in text]
    return whole, [*deltas, {"type": "response.completed", "response": whole}]


def _anthropic(text, calls):
    uses = [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 10}
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    events = [
        {"type": "message_start", "message": {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": c}} for c in text),
        *({"type": "content_block_start", "index": n, "content_block": use} for n, use in enumerate(uses, 1)),
        {"type": "message_delta", "delta": stop},
        {"type": "message_stop"},
    ]
    return {"content": [{"type": "text", "text": text}, *uses], "usage": usage, **stop}, events


def _gemini(text, calls):
    uses = [{"functionCall": {"id": id, "name": name, "args": args}} for id, name, args in calls]
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 10}

    def last(parts):
        return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}], "usageMetadata": usage}

    deltas = [{"candidates": [{"content": {"parts": [{"text": c}]}}]} for c in text]
    return last([{"text": text}, *uses]), [*deltas, last(uses)]


REPLIES = {"openai": _chat, "openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}


def spy(name, ran, result="ok"):
    """A tool that takes anything and notes (name, arguments) in `ran`."""

    async def handler(arguments):
        ran.append((name, arguments))
        return result() if callable(result) else result

    return Tool(name=name, description="A tool.", parameters={"type": "object"}, handler=handler)


@dataclass
class Outcome:
    result: object
    events: list

    @property
    def replies(self):
        return [event.payload["reply"] for event in self.events if event.type == "llm_response"]

    @property
    def shown(self):
        """The text that a reader of the stream is left with."""
        text = ""
        for event in self.events:
            if event.type in ("token", "reset"):
                text = text + event.payload["text"] if event.type == "token" else ""
        return text


async def run_once(model, input="hi", stream=False, **options):
    agent = Agent("a", model=model, **options)
    async with Runtime([agent], store=":memory:") as runtime:
        run = await runtime.start(agent, input, stream=stream)
        events = [event async for event in run.events()]
        return Outcome(await run.result(), events)
