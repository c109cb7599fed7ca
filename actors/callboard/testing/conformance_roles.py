"""What each role promises. Every reply's type is checked on its way here."""

import asyncio
import time
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import ChatMessage
from callboard_protocol.commands import Control
from callboard_protocol.errors import NotFound, StaleOwner
from callboard_protocol.ids import new_id
from callboard_protocol.journal import encode_line
from callboard_protocol.messages import budgets, memory, store
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.observer import Observe
from callboard_protocol.messages.planner import Judge, MakePlan
from callboard_protocol.messages.tools import CheckCall, ListTools, RunInfo, RunTool
from callboard_protocol.plan import plan_problems

from ..runtime.starting import creation
from .conformance import Check, Trial, expect, probe_agent

RUN = RunInfo(run_id="run_probe", root_id="run_probe", epoch=1, session_id="ses_probe", agent="probe")
AWKWARD = 'NUL \0, "quotes", a line\nbreak, \u2028 and 汉字'
AT_ONCE = 8


async def runs_complete_side_by_side(trial: Trial) -> None:
    results = await asyncio.gather(*(trial.runtime.run("probe", "probe") for _ in range(AT_ONCE)))
    expect([result.output for result in results], ["ping"] * AT_ONCE, "the outputs")


async def a_held_call_waits_for_its_decision(trial: Trial) -> None:
    run = await trial.runtime.start("probe", "guarded_probe")
    paused = await run.result()
    expect([call.name for call in paused.pending], ["guarded_probe"], "the pending calls")
    await run.approve(paused.pending[0].id)
    expect((await run.result()).output, "ping", "the output")
    seqs = [event.seq async for event in run.events()]
    expect(seqs, list(range(1, len(seqs) + 1)), "the events' numbers")


async def a_cancelled_run_frees_its_session(trial: Trial) -> None:
    session = new_id("ses")
    run = await trial.runtime.start("probe", "guarded_probe", session_id=session)
    await run.result()
    await run.cancel()
    expect((await run.result()).status, "cancelled", "the status")
    expect((await trial.runtime.run("probe", "probe", session_id=session)).output, "ping", "the next run's output")


async def _stored_run(trial: Trial, **fields: Any) -> store.Create:
    first = ev.RunStart(run_id=new_id("run"), session_id=new_id("ses"), agent="absent", input=AWKWARD)
    create = creation(first, (), take=True, room=10, **fields)
    expect(await trial.ask(create), "taken", "the reply to store.create")
    return create


def _append(run_id: str, epoch: int, **fields: Any) -> store.Append:
    line = encode_line(2, repr(time.time()), "null", ev.Recovered())
    return store.Append(run_id=run_id, epoch=epoch, entries=(store.Entry(run_id=run_id, seq=2, events=line),), **fields)


async def writes_are_safe_to_repeat(trial: Trial) -> None:
    position = (await trial.ask(store.ReadTail())).position
    create = await _stored_run(trial)
    expect(await trial.ask(create), "exists", "the reply to a second store.create")
    append = _append(create.row.id, 1)
    await trial.ask(append)
    await trial.ask(append)
    journal = create.entry.events + append.entries[0].events
    expect((await trial.ask(store.ReadEvents(run_id=create.row.id))).events, journal, "the journal")
    tail = await trial.ask(store.ReadTail(after=position))
    expect("".join(entry.events for entry in tail.entries if entry.run_id == create.row.id), journal, "the tail")


async def a_claim_fences_the_last_owner(trial: Trial) -> None:
    run_id = (await _stored_run(trial)).row.id
    expect(await trial.ask(store.Claim(run_id=run_id)), (), "a claim on an owned run")
    await trial.ask(store.Disown(run_ids=(run_id,), crashed=True))
    leases = await trial.ask(store.Claim(run_id=run_id))
    expect([(lease.epoch, lease.crashed) for lease in leases], [(2, True)], "the next lease's epoch and crashed")
    await trial.expect_error(_append(run_id, 1), StaleOwner)
    expect((await trial.ask(store.ReadHead(run_id=run_id))).seq, 1, "the last seq after a stale append")


async def mail_stays_until_it_is_handled(trial: Trial) -> None:
    run_id = (await _stored_run(trial)).row.id
    id = await trial.ask(store.Post(run_id=run_id, command=Control(type="pause")))
    expect([mail.id for mail in await trial.ask(store.ReadMail(run_id=run_id))], [id], "the inbox")
    await trial.ask(_append(run_id, 1, handled=(id,)))
    expect(await trial.ask(store.ReadMail(run_id=run_id)), (), "the inbox after the append")


async def erasing_a_session_leaves_nothing(trial: Trial) -> None:
    row = (await _stored_run(trial)).row
    blob = store.Blob(session_id=row.session_id, hash="probe", data=bytes(range(256)))
    read = store.ReadBlob(session_id=row.session_id, hash=blob.hash)
    await trial.ask(_append(row.id, 1, blobs=(blob,)))
    expect((await trial.ask(read)).data, blob.data, "the blob")
    expect(await trial.ask(store.Erase(session_id=row.session_id)), 1, "the number of runs erased")
    for message in (read, store.ReadHead(run_id=row.id), store.ReadFamily(run_id=row.id)):
        await trial.expect_error(message, NotFound)


async def a_budget_is_never_overdrawn(trial: Trial) -> None:
    name = new_id("budget")
    await trial.ask(budgets.SetBudget(name=name, max_tokens=100))
    wanted = (budgets.Reserve(name=name, root_id=name, key=str(n), tokens=40, cost=None) for n in range(AT_ONCE))
    expect((await asyncio.gather(*map(trial.ask, wanted))).count("granted"), 2, "the reservations granted")


async def memories_stay_with_their_user(trial: Trial) -> None:
    mine, theirs = memory.Scope(user_id=new_id("user")), memory.Scope(user_id=new_id("user"))
    kept = await trial.ask(memory.Remember(scope=mine, text="Likes green tea"))
    expect(await trial.ask(memory.Recall(scope=theirs, query="green tea")), (), "another user's recall")
    expect(await trial.ask(memory.Forget(scope=theirs, id=kept.id)), 0, "what another user can forget")
    await trial.ask(memory.Remember(scope=mine, text="Likes black tea", id=kept.id))
    found = await trial.ask(memory.Recall(scope=mine, query="black tea"))
    expect([one.text for one in found], ["Likes black tea"], "the recall after a replacement")
    expect(await trial.ask(memory.Forget(scope=mine)), 1, "the number forgotten")
    expect(await trial.ask(memory.Recall(scope=mine)), (), "the recall after forgetting")


async def every_request_gets_a_reply_after_a_cancelled_one(trial: Trial) -> None:
    def request(stream: bool) -> Complete:
        said = (ChatMessage(role="user", content="probe"),)
        ids: dict[str, Any] = {"run_id": new_id("run"), "session_id": RUN.session_id, "step": "answer", "seq": 2}
        return Complete(agent=RUN.agent, messages=said, stream=stream, **ids)

    abandoned = trial.ask(request(False))
    await asyncio.sleep(0)
    abandoned.cancel()
    for reply in await asyncio.gather(trial.ask(request(False)), trial.ask(request(True))):
        expect(bool(reply.text or reply.calls or reply.refusal), True, "whether a reply has any content")


async def a_proposal_can_be_acted_on(trial: Trial) -> None:
    tools = await trial.runtime.engine.ask("tools", ListTools(agent=RUN.agent))
    proposal = await trial.ask(MakePlan(run=RUN, input="probe", tools=tools))
    expect(bool(proposal.plan or proposal.prompt or proposal.problems), True, "whether a proposal has any content")
    if proposal.plan is not None:
        expect(plan_problems(proposal.plan, None, None), [], "the plan's problems")


async def an_unknown_check_does_not_pass(trial: Trial) -> None:
    expect((await trial.ask(Judge(run=RUN, check="no:such_check", output=None))).passed, False, "the verdict")


def _call(name: str, arguments: dict[str, Any], number: int = 0) -> dict[str, Any]:
    ids = {"call_id": f"call_{number}", "key": new_id("key")}
    return {"run": RUN, "agent": RUN.agent, "name": name, "arguments": arguments, **ids}


async def the_list_of_tools_is_stable(trial: Trial) -> None:
    first, second = await asyncio.gather(*(trial.ask(ListTools(agent=RUN.agent)) for _ in range(2)))
    expect(second, first, "a second listing")
    expect(len({spec.name for spec in first}), len(first), "the number of different names")


async def an_unknown_tool_is_a_definite_error(trial: Trial) -> None:
    expect((await trial.ask(RunTool(**_call("no_such_tool", {})))).status, "error", "the outcome")


async def bad_calls_are_refused(trial: Trial) -> None:
    specs = await trial.ask(ListTools(agent=RUN.agent))
    for name in ["no_such_tool", *(spec.name for spec in specs if spec.parameters.get("required"))]:
        verdict = await trial.ask(CheckCall(**_call(name, {})))
        expect(verdict.refusal is not None, True, f"whether {name} without arguments is refused")


async def sample_calls_succeed_side_by_side(trial: Trial) -> None:
    for name, arguments in trial.calls.items():
        outcomes = await asyncio.gather(*(trial.ask(RunTool(**_call(name, arguments, n))) for n in range(AT_ONCE)))
        expect({outcome.status for outcome in outcomes} - {"ok", "deferred"}, set(), f"the failures of {name}")


async def any_event_is_taken_even_twice(trial: Trial) -> None:
    run = await trial.runtime.start(probe_agent(), AWKWARD)
    events = [event async for event in run.events()]
    newer = events[0].model_copy(update={"type": "from_a_later_version", "payload": {}})
    for batch in (events, events[-2:], [newer]):
        await trial.ask(Observe(events=tuple(batch)))


_WHOLE_RUNS = [runs_complete_side_by_side, a_held_call_waits_for_its_decision, a_cancelled_run_frees_its_session]
_TOOLS = [the_list_of_tools_is_stable, an_unknown_tool_is_a_definite_error, sample_calls_succeed_side_by_side]

CHECKS: dict[str, list[Check]] = {
    "store": [
        writes_are_safe_to_repeat,
        a_claim_fences_the_last_owner,
        mail_stays_until_it_is_handled,
        erasing_a_session_leaves_nothing,
        a_budget_is_never_overdrawn,
        *_WHOLE_RUNS,
    ],
    "memory": [memories_stay_with_their_user],
    "llm": [every_request_gets_a_reply_after_a_cancelled_one],
    "toolset": [*_TOOLS],
    "tools": [*_TOOLS, bad_calls_are_refused],
    "planner": [a_proposal_can_be_acted_on, an_unknown_check_does_not_pass],
    "executor": [*_WHOLE_RUNS],
    "observer": [any_event_is_taken_even_twice],
}
