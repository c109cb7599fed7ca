"""Going on from a point of a stored run. The fork is a new run in a copy of the session."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from callboard_protocol import decide
from callboard_protocol import events as ev
from callboard_protocol.codec import as_text, plain
from callboard_protocol.errors import Invalid, NotFound
from callboard_protocol.ids import new_id
from callboard_protocol.journal import Line
from callboard_protocol.messages.memory import Recall, Remember, Scope
from callboard_protocol.state import Family, RunState
from callboard_protocol.views import OpenCall

from ..runtime import Result, Runtime
from ..spec import hooks, usercode
from ..spec.agent import Agent
from ..spec.model import Model
from .cases import Stub
from .journals import Journal, folded, read_blobs, read_earlier, read_family, start_of, write_family
from .stage import Agents, Answers, Stage, recast

MEMORIES_COPIED = 1_000
_REDONE = (
    ev.Transition,
    ev.ModelRequest,
    ev.ModelFailed,
    ev.StepFailed,
    ev.Setback,
    ev.Observation,
    ev.Decided,
    ev.Retried,
    ev.RunEnd,
)
"""A fork never begins right after one of these. Each is half of a move, or a verdict to be reached again."""


@dataclass(frozen=True)
class Fork:
    """
    Attributes:
        result: That of the new run, which is stored beside the original.
        kept: How many events it took over from the run that was named.
        obstacles: Why it could not go on and was cancelled, such as a call with no stub or approval.
    """

    result: Result[Any]
    kept: int
    obstacles: list[str]


async def fork(
    runtime: Runtime,
    run_id: str,
    at: int,
    *,
    agents: Iterable[Agent[Any]] | None = None,
    model: str | Model | None = None,
    instructions: str | None = None,
    input: Any = None,
    stubs: Mapping[str, Any] | None = None,
    approve: Collection[str] | Callable[[OpenCall], Any] = (),
    options: Mapping[str, Any] | None = None,
) -> Fork:
    """Keep a run's events up to `at`, and go on from there to the end. Nothing of the original changes.

    Args:
        agents: Today's agents; by default the runtime's.
        model: Replaces that of every agent.
        instructions: Replaces those of the agent that has the run at that point.
        input: Replaces the run's input. The events that are kept follow it unchanged.
        stubs: By tool, the result that its calls get instead of running.
        approve: The tools with side effects that may really run, or a function that decides on each call.
        options: `deps`, `actors` and `embeddings`, as for a `Runtime`.
    """
    source = runtime.engine
    original = await read_family(source, (await runtime.get(run_id)).id)
    earlier = await read_earlier(source, start_of(original[0]))
    kept = _cut(original, run_id, at)
    count, speaker = len(kept[run_id]), folded(kept.values()).runs[run_id].agent
    cast = recast(
        runtime.agents.values() if agents is None else agents,
        lambda agent: {"instructions": instructions} if instructions is not None and agent.name == speaker else {},
    )
    stage = Stage(cast.values(), options or {}, model)
    await _prepare(kept, original, stage.agents, {} if input is None else {run_id: input})

    session_id = new_id("ses")
    copies = _renamed([*earlier, *kept.values()], session_id)
    past, family = copies[: len(earlier)], copies[len(earlier) :]
    blobs = [
        blob.model_copy(update={"session_id": blob.session_id and session_id})
        for blob in await read_blobs(source, [*earlier, *kept.values()])
    ]
    answers = Answers({name: [Stub(result=result)] for name, result in (stubs or {}).items()}, approve)
    stage.expect(session_id, answers)
    async with stage.runtime as scratch:
        known = {spec.name for specs in (await stage.tools()).values() for spec in specs}
        if strangers := sorted({*answers.stubs, *(() if callable(approve) else approve)} - known):
            raise Invalid(f"there is no tool {strangers[0]!r} to stub or approve (known: {', '.join(sorted(known))})")
        if any(agent.memory for agent in cast.values()):
            await _copy_memories(runtime, scratch, start_of(original[0]), session_id)
        for journal in past:
            await write_family(scratch.engine, [journal])
        await write_family(scratch.engine, family, blobs)
        result, obstacles = await stage.finish(await scratch.get(start_of(family[0]).run_id), answers)
        family = await read_family(scratch.engine, result.run_id)
        blobs = await read_blobs(scratch.engine, [*past, *family])
    for journal in past:
        await write_family(source, [journal])
    await write_family(source, family, blobs)
    return Fork(result, count, obstacles)


def _cut(original: list[Journal], run_id: str, at: int) -> dict[str, Journal]:
    """The family as it stood at one event of one member."""
    journals = {start_of(journal).run_id: journal for journal in original}
    if not 1 <= at <= len(journals[run_id]):
        raise NotFound(f"run {run_id} has events 1 to {len(journals[run_id])}, so there is no event {at}")
    kept = {run_id: _trimmed(journals[run_id][:at])}
    moment = kept[run_id][-1].timestamp
    member = run_id
    while (parent := start_of(journals[member]).parent_id) is not None:
        # Events of one moment may include the child's end, which the parent must not have heard of.
        birth = next(line.seq for line in journals[parent] if getattr(line.fact, "child", None) == member)
        kept[parent] = [line for line in journals[parent] if line.timestamp < moment or line.seq <= birth]
        member = parent
    born = {member}
    for name, journal in journals.items():
        if name in born:
            kept.setdefault(name, journal[:1] + [line for line in journal[1:] if line.timestamp <= moment])
            born |= {line.fact.child for line in kept[name] if type(line.fact) is ev.ToolStarted and line.fact.child}
    return {name: kept[name] for name in journals if name in born}


def _trimmed(journal: Journal) -> Journal:
    """Go back to where the run can go on from: before a cancellation, and to the end of a whole move."""
    retried = max((line.seq for line in journal if type(line.fact) is ev.Retried), default=0)
    stop = next((line.seq for line in journal[retried:] if type(line.fact) is ev.Stop), len(journal) + 1)
    journal = journal[: stop - 1]
    while isinstance(journal[-1].fact, _REDONE):
        journal.pop()
    return _trimmed(journal) if len(journal) < retried else journal


async def _prepare(kept: dict[str, Journal], original: list[Journal], agents: Agents, inputs: dict[str, Any]) -> None:
    """Change the kept events into the beginning of the fork."""
    family = folded(kept.values())
    results = {line.fact.call_id: line.fact for line in _last_first(original) if isinstance(line.fact, ev.ToolResult)}
    now = max(journal[-1].timestamp for journal in kept.values())
    for run in family.runs.values():
        if run.end is not None:
            continue
        if missing := {run.start.agent, run.agent} - agents.keys():
            raise NotFound(f"the run needs the agent {missing.pop()!r} (given: {', '.join(agents) or 'none'})")
        journal, agent = kept[run.id], agents[run.start.agent]
        context = hooks.RunContext(run.id, run.start.session_id, run.start.user_id, agent.name, run.start.context)
        changes: dict[str, Any] = {"limits": agent.limits}
        if run.id in inputs:
            changes["input"] = await hooks.screen(
                "on_input", agent.hooks.get("on_input", ()), plain(inputs[run.id]), context
            )
        journal[0] = journal[0]._replace(fact=run.start.model_copy(update=changes))
        added = list(_loose_ends(family, run, journal[-1].fact, results))
        for briefing in run.briefings.values():  # the stored one would keep yesterday's prompt
            if briefing.agent in agents and callable(instructions := agents[briefing.agent].instructions):
                made = await usercode.call("the instructions function", instructions, context)
                added.append((None, briefing.model_copy(update={"instructions": as_text(plain(made or ""))})))
        journal += [Line(seq, now, step, fact) for seq, (step, fact) in enumerate(added, len(journal) + 1)]


def _last_first(journals: list[Journal]) -> Iterator[Line]:
    return (line for journal in journals for line in reversed(journal))


def _loose_ends(
    family: Family, run: RunState, last: ev.Fact, results: Mapping[str, ev.ToolResult]
) -> Iterator[tuple[str | None, ev.Fact]]:
    if type(last) is ev.PlanMade:
        yield from ((record.step.id, record.fact) for record in decide.restart_steps(run) if record.step)
    if run is family.root and family.halt is not None:
        yield None, ev.Resumed(by="fork")
    if run.status == "paused":
        yield None, decide.move(run, None, "run", "queued").fact
    for step in run.active.values():
        for call in step.calls:
            result = results.get(call.id) if call.status in ("started", "deferred") and call.child is None else None
            if result is not None and not (call.idempotent and result.code == "cancelled"):
                yield step.id, result  # it was under way, so it has happened
            elif call.status in ("held", "proposed") and call.hold is not None:
                # An approval was given to the original, and is no leave to do the same thing twice.
                yield step.id, call.hold.model_copy(update={"expires_at": None})


def _renamed(journals: list[Journal], session_id: str) -> list[Journal]:
    """Copies under new ids, moved in time to end now, so that the clocks of their steps go on where they were."""
    ids: dict[str | None, str] = {start_of(journal).run_id: new_id("run") for journal in journals}
    shift = time.time() - max(journal[-1].timestamp for journal in journals)

    def rename(fact: ev.Fact) -> ev.Fact:
        changes: dict[str, Any] = {}
        if type(fact) is ev.RunStart:
            changes = {"run_id": ids[fact.run_id], "parent_id": ids.get(fact.parent_id), "session_id": session_id}
            changes |= {"rehearsal": True, "on_unknown": "wait"}
            changes |= dict.fromkeys(["budget", "timeout", "trace", "fingerprint"])
        elif type(fact) is ev.ToolStarted:
            changes["child"] = ids.get(fact.child, fact.child)
        for field in ("call_id", "after"):
            *call, owner = (getattr(fact, field, None) or "").split("#")
            if len(call) == 2:  # the id of a call in a child's plan ends in the child's
                changes[field] = "#".join([*call, ids.get(owner, owner)])
        return fact.model_copy(update=changes) if changes else fact

    return [[Line(seq, at + shift, step, rename(fact)) for seq, at, step, fact in journal] for journal in journals]


async def _copy_memories(source: Runtime, scratch: Runtime, root: ev.RunStart, session_id: str) -> None:
    latest = Recall(scope=Scope(user_id=root.user_id, session_id=root.session_id), limit=MEMORIES_COPIED)
    scope = Scope(user_id=root.user_id, session_id=session_id)
    for memory in reversed(await source.engine.ask("memory", latest)):
        fields = memory.model_dump(include={"id", "text", "kind", "long_term"})
        await scratch.engine.ask("memory", Remember(scope=scope, **fields))
