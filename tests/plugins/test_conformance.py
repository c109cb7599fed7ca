"""The conformance kit passes the built-in actors and the examples, and catches a plug-in that breaks a promise."""

import io
import runpy
import subprocess
import sys

import pytest

from callboard import Subprocess, Toolset, Wrapper, builtin_actor, handles, tool
from callboard.observe import JsonLogs, OpenTelemetry
from callboard.testing import check_plugin, probe_agent
from callboard_protocol.messages import memory, store
from callboard_protocol.messages.tools import CheckCall, Verdict
from callboard_protocol.roles import REPLACEABLE
from tests.plugins.support import EXAMPLES, hosted, node


@pytest.mark.parametrize("role", REPLACEABLE)
@pytest.mark.parametrize("place", ["here", "in a child"])
async def test_the_built_in_actors_conform(role, place, store):
    here = builtin_actor(role, [probe_agent()], store=store)
    plugin = here if place == "here" else hosted("probe", role, store, role=role)
    assert await check_plugin(plugin, calls={"probe": {"text": "x"}})


async def test_the_other_plugins_in_the_package_conform():
    assert await check_plugin(Toolset([tool(lambda: "x", name="x")]), calls={"x": {}})
    assert await check_plugin(JsonLogs(io.StringIO()))
    assert await check_plugin(OpenTelemetry())


async def test_the_examples_conform():
    assert await check_plugin(runpy.run_path(EXAMPLES / "caching.py")["CachingLLM"]())
    assert await check_plugin(runpy.run_path(EXAMPLES / "audit.py")["Audit"]())
    toolset = Subprocess([node(), EXAMPLES / "tools.mjs"], role="toolset")
    assert await check_plugin(toolset, calls={"count_words": {"text": "a b"}})


@pytest.mark.parametrize(
    ("name", "printed"),
    [("caching", "3 runs, 1 model call"), ("audit", "manager approved"), ("javascript", '{"words":6}')],
)
def test_the_examples_run(name, printed):
    if name == "javascript":
        node()
    assert printed in subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True).stdout


class Unfenced(Wrapper):
    role = "store"

    @handles
    async def append(self, message: store.Append):
        await self.inner(message.model_copy(update={"epoch": 2}) if "recovered" in str(message) else message)
        return False


class OneBigMemory(Wrapper):
    role = "memory"

    @handles
    async def remember(self, message: memory.Remember):
        self.scope = message.scope
        return await self.inner(message)

    @handles
    async def recall(self, message: memory.Recall):
        return await self.inner(message.model_copy(update={"scope": self.scope}))


class Lax(Wrapper):
    role = "tools"

    @handles
    def check(self, call: CheckCall):
        return Verdict()


@pytest.mark.parametrize(
    ("plugin", "check"),
    [
        (Unfenced, "a_claim_fences_the_last_owner: store.append should have failed with stale_owner"),
        (OneBigMemory, "memories_stay_with_their_user"),
        (Lax, "bad_calls_are_refused"),
    ],
)
async def test_a_broken_promise_is_named(plugin, check):
    with pytest.raises(AssertionError, match=check):
        await check_plugin(plugin())
