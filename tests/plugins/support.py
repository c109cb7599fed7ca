"""Starting the children that these tests use, and running one tool call."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from callboard import Agent, Subprocess
from callboard.testing import ScriptedModel, call
from callboard_protocol.chat import ToolCall
from callboard_protocol.codec import dumps
from tests.support import of_type

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
EXAMPLES = ROOT / "examples" / "plugins"


def hosted(name, *arguments, role, **options):
    """An actor of hosted.py in a child."""
    return Subprocess([sys.executable, HERE / "hosted.py", name, *arguments], role=role, **options)


def unruly(*arguments, role="toolset", **options):
    return Subprocess([sys.executable, "-S", HERE / "unruly.py", *arguments], role=role, **options)


def node():
    if not (found := shutil.which("node")):
        (pytest.fail if os.environ.get("CALLBOARD_REQUIRE_ALL") == "1" else pytest.skip)("Node is not installed")
    return found


def caller(**options):
    """An agent that makes the call that its input spells out, then ends."""

    def turn(request):
        last = request.messages[-1]
        return ToolCall.model_validate_json(last.content) if last.role == "user" else "done"

    return Agent("caller", ScriptedModel(turn), **options)


async def start_call(runtime, name, /, session_id=None, **arguments):
    return await runtime.start("caller", dumps(call(name, **arguments)), session_id=session_id)


async def outcome_of(run):
    """The payload of the run's one tool result."""
    assert (await run.result()).output == "done"
    [result] = await of_type(run, "tool_result")
    return result.payload


async def use(runtime, name, /, **arguments):
    return await outcome_of(await start_call(runtime, name, **arguments))


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
