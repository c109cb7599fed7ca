import sys
import textwrap

import pytest

APP = '''
import asyncio
from pathlib import Path

from callboard import Agent, Check, ToolError, tool
from callboard.spec.prices import Price
from callboard.testing import ScriptedModel, call


@tool(idempotent=True)
async def look(key: str) -> str:
    """Look something up."""
    if key == "bad":
        raise ToolError("no such key")
    return f"value of {key}"


async def send(to: str) -> str:
    """Send a letter."""
    Path(__file__).with_name("sent").write_text(to)
    return "sent"


def obey(request):
    """An input of `look:a send:b` makes those calls, one a turn. Any other is echoed."""
    said = [message for message in request.messages if message.role == "user"][-1].content
    calls = [word.split(":") for word in said.split() if word.startswith(("look:", "send:"))]
    if request.turn < len(calls):
        name, value = calls[request.turn]
        return call(name, **{"key" if name == "look" else "to": value})
    return request.messages[-1].content


model = ScriptedModel(obey, price=Price(input=1000, output=1000))
agent = Agent("echo", model, tools=[look, send], check=lambda answer: answer != "wrong")
judge_model = ScriptedModel(lambda request: {"reason": "rude", "passed": "please" in request.messages[0].content})


def is_short(answer):
    return len(answer) < 5


async def is_cheap(answer, result):
    return Check(passed=result.usage.output_tokens < 3, reason="too dear")


def insists(answer):
    assert answer == "hi", "not a greeting"
    return True


def complains(answer):
    return answer == "hi" or "that is no greeting"
'''


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a case file beside an app.py."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "app.py").write_text(APP)

    def write(content, name="cases.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    yield write
    sys.modules.pop("app", None)
