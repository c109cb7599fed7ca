"""A model that says what it is told to, so that an agent's tests need no provider."""

import inspect
import json
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from callboard_protocol.chat import Reply, ToolCall, Usage
from callboard_protocol.codec import as_text, plain
from callboard_protocol.errors import ModelError
from callboard_protocol.messages.llm import Complete

from ..spec.model import Emit, LocalModel

KEPT_REQUESTS = 10_000


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call, for a script."""
    return ToolCall(name=name, arguments=json.dumps(plain(arguments)))


class ScriptedModel(LocalModel):
    """Gives the nth turn of its script as a run's nth reply.

    It goes by the request and not by a counter, so one model serves concurrent runs and runs that recover from
    a crash. A turn is text, a `call(...)`, a list of calls, any other value to send as JSON, a `Reply`, a
    `ModelError` to raise, or a function of the request that gives one of those. A function in last place
    answers all later turns too.

    Attributes:
        requests: The latest requests that it was sent.
    """

    def __init__(self, *script: Any, name: str = "model", **settings: Any) -> None:
        super().__init__(f"scripted:{name}", **{"retries": 0, **settings})
        self.script = script
        self.requests: deque[Complete] = deque(maxlen=KEPT_REQUESTS)

    async def complete(self, request: Complete, emit: Emit) -> Reply:
        self.requests.append(request)
        turn = self._turn(request.turn)
        if callable(turn):
            turn = turn(request)
            turn = await turn if inspect.isawaitable(turn) else turn
        if isinstance(turn, Exception):
            raise turn
        reply = turn if isinstance(turn, Reply) else _reply(turn, request)
        if request.stream:
            for word in re.findall(r"\s*\S+\s*", reply.text):
                emit("token", word)
        return reply

    def _turn(self, number: int) -> Any | Callable[[Complete], Any]:
        if number < len(self.script):
            return self.script[number]
        if self.script and callable(self.script[-1]):
            return self.script[-1]
        raise ModelError(f"the script has {len(self.script)} turns, and the run wants another", code="script_ended")


def _reply(turn: Any, request: Complete) -> Reply:
    calls = (turn,) if isinstance(turn, ToolCall) else ()
    if isinstance(turn, list | tuple) and turn and all(isinstance(part, ToolCall) for part in turn):
        calls = tuple(turn)
    text = "" if calls else as_text(plain(turn))
    # About four characters make a token.
    sent = len(request.instructions) + sum(len(message.content) for message in request.messages)
    written = len(text) + sum(len(one.name) + len(one.arguments) for one in calls)
    usage = Usage(input_tokens=sent // 4 + 1, output_tokens=written // 4 + 1)
    return Reply(text=text, calls=calls, finish="tool_calls" if calls else "stop", usage=usage)
