"""The SQLite file: sharing it, losing a process on it, and what can be wrong with it."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from callboard import Invalid, Runtime, StoreError
from callboard.testing import call
from callboard_protocol.errors import StaleOwner
from callboard_protocol.messages.store import Append, Claim, Disown, Entry
from tests.engine import stored_app
from tests.support import Gate, agent_with, journal, of_type, results_seen, until

ROOT = Path(__file__).parents[2]
databases = pytest.mark.databases


@contextlib.contextmanager
def process(*arguments):
    command = [sys.executable, "-m", "tests.engine.stored_app", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


@databases
async def test_after_kill_9_a_living_runtime_adopts_the_run_and_pays_nobody_twice(store, tmp_path):
    ledger = tmp_path / "ledger"
    agent = stored_app.shop(ledger)
    async with Runtime([agent], store=store) as runtime:
        with process("hang", store, ledger):
            await until(lambda: ledger.exists() and len(ledger.read_text().split()) == 3)
            run = await runtime.get("order")
            await until(lambda: of_type(run, "tool_result"))
            assert not await of_type(run, "recovered")
        result = await run.result()
        assert len(await of_type(run, "llm_response")) == 2
    assert (result.status, result.error_code) == ("paused", "unknown_outcome")
    assert sorted(ledger.read_text().split()) == ["email", "look", "look", "pay"]
    assert [text[:11] for text in results_seen(agent)] == ["email", "The outcome", "look"]


@pytest.mark.parametrize("scene", ["die", "die_in_deps"])
async def test_a_run_that_keeps_killing_its_process_pauses(store, tmp_path, scene):
    deaths = 0
    while deaths < 10:
        with process(scene, store, tmp_path / "ledger") as child:
            if await asyncio.to_thread(child.wait) == 0:
                assert child.stdout.read().startswith("crash_loop")
                break
        deaths += 1
    assert deaths in (4, 5)  # the first may come before the run is stored as running
    async with Runtime([stored_app.shop(tmp_path / "ledger")], store=store) as runtime:
        run = await runtime.get("look")
        await run.resume()
        assert (await run.result()).output == "done"


@databases
async def test_four_processes_make_and_share_one_store(store, tmp_path):
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(process("busy", store, tmp_path / "ledger")) for _ in range(4)]
        for child in children:
            assert await asyncio.to_thread(child.communicate) == ("", "")
    async with Runtime(store=store) as runtime:
        assert len(await runtime.runs(status="completed", limit=1000)) == 4 * 30
        assert len(await runtime.messages("shared")) == 4 * 10 * 4


@databases
async def test_a_stale_owners_append_fails_alone_and_a_repeated_one_is_harmless(store):
    gate = Gate()
    agent = agent_with(call("Gate"), "done", tools=[gate])
    async with Runtime([agent], store=store) as runtime:
        taken, kept = [await runtime.start(agent, "go") for _ in range(2)]
        await gate.reached(2)
        ask = runtime.engine.store
        await ask(Disown(run_ids=(taken.id,), delay=3600))
        [lease] = await ask(Claim(run_id=taken.id))
        before = await journal(taken)
        gate.open()
        assert (await kept.result()).output == "done"
        await until(lambda: not runtime.engine.supervisor.jobs)
        assert await journal(taken) == before
        seq = len(before) + 1
        line = f'[{seq},1,null,"recovered",{{}}]\n'
        append = Append(run_id=taken.id, epoch=lease.epoch, entries=[Entry(run_id=taken.id, seq=seq, events=line)])
        await ask(append), await ask(append)
        with pytest.raises(StaleOwner):
            await ask(append.model_copy(update={"epoch": 1}))
        assert len(await journal(taken)) == seq


async def test_only_its_owner_can_read_it_and_erasure_leaves_no_bytes(store):
    agent = agent_with("done")
    Path(store).touch(0o644)
    async with Runtime([agent], store=store) as runtime:
        await runtime.run(agent, "my secret " * 2000, user_id="ann")
        files = list(Path(store).parent.rglob("*"))
        assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in files} == {0}
        await runtime.erase(user_id="ann")
        copy = subprocess.run(["cat", *(path for path in files if path.is_file())], capture_output=True, check=True)
        assert b"my secret" not in copy.stdout


def foreign(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE customers (name)")


def newer(path):
    shutil.copy(stored_app.FIXTURE, path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


def corrupt(path):
    whole = stored_app.FIXTURE.read_bytes()
    path.write_bytes(whole[:100] + b"\xff" * (len(whole) - 100))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (foreign, "another program's"),
        (newer, "upgrade Callboard"),
        (corrupt, "corrupt"),
        (lambda path: path.write_text("my notes\n" * 100), "not a Callboard store"),
        (lambda path: path.write_text("x"), "not a Callboard store"),
    ],
)
async def test_a_file_that_is_not_ours_to_use_is_named_and_left_untouched(store, spoil, cause):
    spoil(path := Path(store))
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StoreError, match=cause):
        await Runtime(store=store).__aenter__()
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert os.listdir(path.parent) == [path.name]


async def test_a_place_that_cannot_hold_a_store_is_named(tmp_path):
    for place in (tmp_path, tmp_path / "missing" / "runs.db"):
        with pytest.raises(StoreError, match=tmp_path.name):
            await Runtime(store=place).__aenter__()
    with pytest.raises(Invalid) as refusal:
        await Runtime(store="mysql://root:hunter2@db").__aenter__()
    assert "hunter2" not in str(refusal.value)


def test_a_read_only_file_is_named():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        store = shutil.copy(stored_app.FIXTURE, folder)
        Path(store).chmod(0o444)
        with process("read_only", store, "") as child:
            assert "read-only" in child.communicate()[0]


def test_a_full_disk_is_named_and_loses_nothing(store, tmp_path):
    with process("full", store, tmp_path / "ledger") as child:
        assert child.communicate()[0].split() == ["refused", "stalled", "done"]
    assert (tmp_path / "ledger").read_text().split() == ["pay"]


async def test_the_store_that_format_1_wrote_opens_whole_and_goes_on(store, tmp_path):
    shutil.copy(stored_app.FIXTURE, store)
    agents = stored_app.fixture_agents(tmp_path / "ledger")
    async with Runtime(agents, store=store) as runtime:
        rows = await runtime.runs()
        assert {row.id: row.status for row in rows if not row.agent.startswith("(")} == stored_app.FIXTURE_RUNS
        for row in rows:
            run = await runtime.get(row.id)
            assert (await run.state())["seq"] == len(await journal(run))
        assert [message.content for message in await runtime.messages("chat")][:3] == ["old", "older", "look"]
        assert [memory.text for memory in await runtime.memory.recall("tea", user_id="ann")] == ["Likes tea."]
        assert (await (await runtime.get("planned")).state())["plan"]["version"] == 2
        paused = await runtime.get("paused")
        await paused.approve((await paused.result()).pending[0].id)
        assert (await paused.result()).output == "done"
    assert (tmp_path / "ledger").read_text().split() == ["refund"]
