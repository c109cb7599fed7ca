"""From a caller's arguments to a stored run."""

import importlib
import json
import sys
import time
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_args

from callboard_protocol import events as ev
from callboard_protocol.base import trusted
from callboard_protocol.chat import File
from callboard_protocol.codec import as_text, digest, dumps, plain
from callboard_protocol.errors import Conflict, Invalid, NotFound, Overloaded
from callboard_protocol.files import take_files
from callboard_protocol.ids import new_id
from callboard_protocol.journal import decode_lines, encode_line
from callboard_protocol.messages.budgets import ReadBudget
from callboard_protocol.messages.store import Blob, Create, Entry, ListRuns, OnBusy, ReadEvents, RunRow
from callboard_protocol.transitions import ENDED, RunStatus

from ..spec import hooks
from ..spec.agent import Agent
from ..spec.checks import require_caps, require_positive
from .engine import Engine
from .ids import Id, optional_id
from .run import Run

MAX_INPUT_CHARS = 64_000_000
MAX_CONTEXT_CHARS = 1_000_000

_ON_BUSY = get_args(OnBusy)
_run_start, _entry, _create = trusted(ev.RunStart), trusted(Entry), trusted(Create)


class StartOptions(TypedDict, total=False):
    run_id: Id | None
    session_id: Id | None
    user_id: Id | None
    context: Any
    stream: bool
    on_busy: OnBusy | None
    on_unknown: Literal["wait", "fail"]
    timeout: float | None
    max_tokens: int | None
    max_cost: float | None
    budget: str | None
    rehearsal: bool


async def start(engine: Engine, agent: Agent[Any], given: Any, options: StartOptions) -> Run[Any]:
    if options.get("run_id") is None:  # a known id is answered however full the queue is
        engine.supervisor.require_room()
    value, files = (given, ()) if type(given) is str else take_files(given)
    first = _describe(agent, "" if files and value is None else value, files, options)
    named = options.get("run_id") is not None
    if first.budget is not None:
        await engine.store(ReadBudget(name=first.budget))
    if "on_input" in agent.hooks:
        if named and await _exists(engine, first):
            return Run(engine, first.run_id)
        context = hooks.RunContext(first.run_id, first.session_id, first.user_id, agent.name, plain(first.context))
        screened = await hooks.screen("on_input", agent.hooks["on_input"], first.input, context)
        stored = first.model_copy(update={"input": screened, "fingerprint": _fingerprint(first)})
    else:
        stored = first
    create = creation(
        stored,
        (),
        blobs=tuple(Blob(session_id=first.session_id, hash=file.ref.hash, data=file.data) for file in files),
        new_id=not named,
        new_session=options.get("session_id") is None,
        take=engine.supervisor.worker,
        on_busy=options.get("on_busy"),
        room=engine.supervisor.room,
    )
    try:
        is_new, job = await engine.supervisor.admit(create, stored)
    except Overloaded:
        if named and await _exists(engine, first):
            return Run(engine, first.run_id)
        raise
    if not is_new:
        await _exists(engine, first)
    elif job is None and not create.new_session:
        await _stir_session(engine, first, create.on_busy)
    return Run(engine, first.run_id, job)


async def _stir_session(engine: Engine, first: ev.RunStart, on_busy: OnBusy | None) -> None:
    """A run has joined the line in its session. No worker need be there to do what that calls for."""
    if on_busy == "cancel":
        for row in await engine.store(ListRuns(session_id=first.session_id, before=first.run_id)):
            if row.status not in ENDED:
                await engine.supervisor.attend(row.id)
    if first.timeout is not None:  # whoever takes it leaves it due at its deadline
        await engine.supervisor.attend(first.run_id)


def creation(first: ev.RunStart, rest: Sequence[tuple[str | None, ev.Fact]], **fields: Any) -> Create:
    """The message that stores a run which begins with these events."""
    now = time.time_ns() // 1000 / 1e6
    stamp = dumps(now)
    text = encode_line(1, stamp, "null", first)
    for seq, (step, fact) in enumerate(rest, 2):
        text += encode_line(seq, stamp, dumps(step), fact)
    status = rest[-1][1].status if rest and isinstance(rest[-1][1], ev.RunEnd) else RunStatus.QUEUED
    entry = _entry(run_id=first.run_id, seq=1 + len(rest), events=text)
    return _create(row=RunRow.of(first, first.run_id, now, status), entry=entry, **fields)


def _describe(agent: Agent[Any], value: Any, files: tuple[File, ...], options: StartOptions) -> ev.RunStart:
    if not options.keys() <= StartOptions.__optional_keys__:
        raise TypeError(f"start() got unexpected keywords {sorted(options.keys() - StartOptions.__optional_keys__)}")
    value, context = plain(value), plain(options.get("context"))
    for name, content, limit in (("input", value, MAX_INPUT_CHARS), ("context", context, MAX_CONTEXT_CHARS)):
        if content is not None and (size := len(as_text(content))) > limit:
            raise Invalid(f"the {name} has {size} characters, and the limit is {limit}")
    if options.get("on_busy") not in (None, *_ON_BUSY):
        raise Invalid(f"on_busy must be one of {_ON_BUSY}, not {options['on_busy']!r}")
    if options.get("on_unknown", "wait") not in ("wait", "fail"):
        raise Invalid(f"on_unknown must be 'wait' or 'fail', not {options['on_unknown']!r}")
    limits = agent.limits
    if "max_tokens" in options or "max_cost" in options or "timeout" in options:
        caps = {"max_tokens": options.get("max_tokens"), "max_cost": options.get("max_cost")}
        require_caps("a run", options.get("max_tokens"), options.get("max_cost"))
        require_positive("a run", timeout=options.get("timeout"))
        limits = ev.Limits.model_validate(dict(limits) | {name: cap for name, cap in caps.items() if cap})
    return _run_start(
        run_id=optional_id(options.get("run_id"), "run_id") or new_id("run"),
        session_id=optional_id(options.get("session_id"), "session_id") or new_id("ses"),
        agent=agent.name,
        input=value,
        files=tuple(file.ref for file in files),
        user_id=optional_id(options.get("user_id"), "user_id"),
        context=context,
        stream=bool(options.get("stream")),
        limits=limits,
        budget=optional_id(options.get("budget"), "budget"),
        timeout=None if (timeout := options.get("timeout")) is None else float(timeout),
        on_unknown=options.get("on_unknown", "wait"),
        rehearsal=bool(options.get("rehearsal")),
        trace=_trace_context(),
    )


def _trace_context() -> dict[str, str] | None:
    """The caller's OpenTelemetry span, if the caller uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    carrier: dict[str, str] = {}
    importlib.import_module("opentelemetry.trace.propagation.tracecontext").TraceContextTextMapPropagator().inject(
        carrier
    )
    return carrier or None


def _fingerprint(start: ev.RunStart) -> str:
    return start.fingerprint or digest(json.dumps([start.run_id, start.input], sort_keys=True))


async def _exists(engine: Engine, wanted: ev.RunStart) -> bool:
    """Whether this very start is stored already. Raises `Conflict` if a different one has its id."""
    try:
        page = await engine.store(ReadEvents(run_id=wanted.run_id, entries=1))
    except NotFound:
        return False
    stored = next(decode_lines(page.events)).fact
    assert isinstance(stored, ev.RunStart)
    for name, same in (
        ("agent", stored.agent == wanted.agent),
        ("user", stored.user_id == wanted.user_id),
        ("input", _fingerprint(stored) == _fingerprint(wanted) and stored.files == wanted.files),
    ):
        if not same:
            raise Conflict(f"run {wanted.run_id!r} already exists with a different {name}")
    return True
