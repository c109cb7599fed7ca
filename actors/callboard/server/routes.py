"""The API's routes. A handler's docstring is its description in the OpenAPI document."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sse_starlette.sse import AppStatus
from starlette.responses import Response

from callboard_protocol.chat import File
from callboard_protocol.errors import NotFound
from callboard_protocol.fold import fold
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.store import ReadHead, ReadSession
from callboard_protocol.state import RunState
from callboard_protocol.transitions import ENDED
from callboard_protocol.views import RunDocument

from ..observe.gauges import Gauges, gauges
from ..observe.meter import RunMetrics, measure
from ..observe.stats import Report
from ..runtime import Run
from . import access, inputs, showing
from .access import Forbidden, oversees_run, owns_run, owns_session
from .endpoint import HEADERS, Operation, Visit, json_response, parsed
from .showing import Inbox, RunPage, RunView, SessionView, screened
from .stream import event_stream

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

MAX_WAIT = 300
STATS_PATIENCE = 0.5
OPERATIONS: list[Operation] = []
"""An id may hold a slash, so a route that ends in one comes after those that go on."""


def route(method_and_path: str, gives: type | str = "application/json") -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        OPERATIONS.append(Operation.of(method_and_path, handler, gives))
        return handler

    return add


@route("POST /runs", RunView)
async def start_run(visit: Visit, body: inputs.Start, query: inputs.Waiting) -> Response:
    """Start a run. The answer comes once it is stored: 202, or 200 if it has ended or paused."""
    runtime, caller = visit.runtime, visit.caller
    options: Any = {name: value for name in inputs.OPERATOR_OPTIONS if (value := getattr(body, name)) is not None}
    if options:
        caller.require("operator", f"set {', '.join(options)}")
    if body.agent not in visit.service.agents and not caller.has("operator"):
        raise NotFound(f"there is no agent {body.agent!r}")
    for option, visible in (("run_id", owns_run), ("session_id", owns_session)):
        if (name := getattr(body, option)) is not None:
            options[option] = await access.stored_id(runtime, caller, name, visible)
    options = {"stream": body.stream, "on_busy": body.on_busy, **caller.options, **options, "user_id": caller.user_id}
    files = [File(data=file.data, media_type=file.media_type, name=file.name) for file in body.files]
    run = await runtime.start(body.agent, [body.input, *files] if files else body.input, **options)
    if body.wait or query.wait:
        view = await _view(visit, run, wait=True)
    else:
        head = await runtime.engine.store(ReadHead(run_id=run.id))
        accepted = RunView(run_id=run.id, session_id=head.session_id, status=head.status)
        view = await _view(visit, run) if _settled(head.status) else accepted.model_dump()
    return json_response(view, 200 if _settled(view["status"]) else 202)


@route("GET /runs", RunPage)
async def list_runs(visit: Visit, query: inputs.RunFilter) -> Any:
    """List runs, newest first."""
    caller, filters = visit.caller, query.model_dump()
    if query.parent_id is not None:
        caller.require("operator", "list child runs")
    if query.before is not None:
        filters["before"] = await visit.find(query.before, access.pages_from)
    if not caller.has("approver"):
        filters["user_id"] = caller.user_id
    try:
        if query.session_id is not None:
            filters["session_id"] = await visit.find(query.session_id, owns_session)
    except NotFound:
        return {"runs": [], "next": None}
    rows = await visit.runtime.runs(**filters) if query.user_id in (None, filters["user_id"]) else []
    runs = [
        screened({"run_id": row.id} | row.model_dump(exclude={"id", "root_id"}), visit.service.redact)
        for row in rows
        if caller.has("operator") or await oversees_run(visit.runtime, caller, row.id)
    ]
    return {"runs": runs, "next": rows[-1].id if len(rows) == query.limit else None}


@route("GET /approvals", Inbox)
async def list_approvals(visit: Visit, query: inputs.Paging) -> Any:
    """List the paused runs that have calls waiting for a decision or a result. For approvers."""
    visit.caller.require("approver", "see the inbox")
    page = await list_runs(visit, inputs.RunFilter.model_validate({"status": "paused", **query.model_dump()}))
    waiting = []
    for row in page["runs"]:
        with contextlib.suppress(NotFound):  # erased since it was listed
            view = await _view(visit, await visit.runtime.get(row["run_id"]))
            if view["pending"] or view["unknown"]:
                waiting.append(row | {"pending": view["pending"], "unknown": view["unknown"]})
    return page | {"runs": waiting}


@route("GET /runs/{run_id}/events", "text/event-stream")
async def follow_run(visit: Visit, query: inputs.Following) -> Response:
    """Follow a run as server-sent events, until it ends. An event's id is its `seq`; live tokens have none."""
    run = await visit.run()
    after = parsed(inputs.Following, {"after": visit.request.headers.get("last-event-id") or query.after}).after
    if visit.caller.has("operator"):
        return event_stream(run.events(after, query.wait), visit.service.redact)
    return event_stream(showing.for_owner(run.events(0, query.wait), after), visit.service.redact)


@route("GET /runs/{run_id}/state", RunDocument)
async def get_state(visit: Visit, query: inputs.Moment) -> Any:
    """Get the whole run as one document, now or as of an event. For operators."""
    return screened(await (await visit.run("operator")).state(query.at), visit.service.redact)


@route("GET /runs/{run_id}/request", Complete)
async def get_request(visit: Visit, query: inputs.Event) -> Any:
    """Get what the model was sent. For operators."""
    request = await (await visit.run("operator")).request(query.seq)
    return screened(request.model_dump(mode="json"), visit.service.redact)


@route("GET /runs/{run_id}/metrics", RunMetrics)
async def get_metrics(visit: Visit) -> Any:
    """Get a run's duration, calls, tokens and cost, its descendants' included. For operators."""
    return await measure(visit.runtime, (await visit.run("operator")).id)


@route("POST /runs/{run_id}/approve", RunView)
async def approve(visit: Visit, body: inputs.Approval) -> Any:
    """Let a held call run. For approvers. The first decision wins, and a different one gets 409."""
    run = await visit.run("approver", oversees_run)
    await run.approve(body.call_id, by=visit.by)
    return await _view(visit, run)


@route("POST /runs/{run_id}/reject", RunView)
async def reject(visit: Visit, body: inputs.Rejection) -> Any:
    """Refuse a held call. For approvers."""
    run = await visit.run("approver", oversees_run)
    await run.reject(body.call_id, body.reason, by=visit.by)
    return await _view(visit, run)


@route("POST /runs/{run_id}/resolve", RunView)
async def resolve(visit: Visit, body: inputs.Resolution) -> Any:
    """Give the result of an unknown, deferred or held call. For approvers."""
    run = await visit.run("approver", oversees_run)
    await run.resolve(body.call_id, body.result, failed=body.failed, by=visit.by)
    return await _view(visit, run)


@route("POST /runs/{run_id}/cancel", RunView)
async def cancel(visit: Visit, body: inputs.Body) -> Any:
    """End a run and its descendants."""
    run = await visit.run()
    await run.cancel(by=visit.by)
    return await _view(visit, run)


@route("POST /runs/{run_id}/pause", RunView)
async def pause(visit: Visit, body: inputs.Body) -> Any:
    """Pause a run once its calls under way have settled. For operators."""
    run = await visit.run("operator")
    await run.pause(by=visit.by)
    return await _view(visit, run)


@route("POST /runs/{run_id}/resume", RunView)
async def resume(visit: Visit, body: inputs.Resumption) -> Any:
    """Go on with a paused or failed run, with new limits if given. For operators."""
    run = await visit.run("operator")
    await run.resume(max_tokens=body.max_tokens, max_cost=body.max_cost, by=visit.by)
    return await _view(visit, run)


@route("GET /runs/{run_id}", RunView)
async def get_run(visit: Visit, query: inputs.Waiting) -> Any:
    """Get a run's status and output."""
    return await _view(visit, await visit.run(visible=oversees_run), query.wait)


@route("GET /sessions/{session_id}/files/{hash}", "application/octet-stream")
async def get_file(visit: Visit) -> Response:
    """Download a file that one of the session's messages refers to."""
    session_id, wanted = await visit.session_id(), visit.request.path_params["hash"]
    if visit.service.redact is not None:
        raise Forbidden("files cannot be redacted, so this server shows none")
    if not visit.caller.has("operator"):  # the others came from tools
        sent = {file.hash for run in await _session(visit, session_id) for file in run.start.files}
        if wanted not in sent:
            raise NotFound(f"there is no file {wanted!r:.100}")
    # Never its own media type: an uploaded page would run beside the viewer and its token.
    headers = HEADERS | {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox"}
    return Response(await visit.runtime.file(session_id, wanted), 200, headers, "application/octet-stream")


@route("GET /sessions/{session_id}", SessionView)
async def get_session(visit: Visit) -> Any:
    """Get a session's conversation."""
    session_id = await visit.session_id()
    fields = None if visit.caller.has("operator") else {"role", "content", "files"}
    messages = [
        screened({"run_id": run.id} | message.model_dump(mode="json", include=fields), visit.service.redact)
        for run in await _session(visit, session_id)
        for message in showing.said(run, visit.caller)
    ]
    return {"session_id": session_id, "messages": messages}


@route("DELETE /sessions/{session_id}")
async def erase_session(visit: Visit) -> Any:
    """Cancel a session's runs and delete all that is stored of it. For operators."""
    session_id = await visit.session_id()
    visit.caller.require("operator", "erase a session")
    if not await visit.runtime.runs(session_id=session_id, limit=1):
        raise access.missing(session_id, owns_session)
    return {"erased_runs": await visit.runtime.erase(session_id=session_id)}


@route("GET /stats", Report)
async def get_stats(visit: Visit, query: inputs.Period) -> Any:
    """Get metrics by day, agent, model and tool. For operators. While `progress` is below 1, ask again."""
    visit.caller.require("operator", "see metrics")
    return await visit.service.stats.report(query.days, STATS_PATIENCE)


@route("GET /gauges", Gauges)
async def get_gauges(visit: Visit) -> Any:
    """Get the mailboxes, permits and run queue of the process that answers. For operators."""
    visit.caller.require("operator", "see gauges")
    return gauges(visit.runtime)


def _settled(status: str) -> bool:
    return status in ENDED or status == "paused"


async def _view(visit: Visit, run: Run[Any], wait: bool = False) -> dict[str, Any]:
    state = (await _outcome(visit, run) if wait else None) or await run.state()
    return screened(showing.run_view(run.id, state, visit.caller), visit.service.redact)


async def _outcome(visit: Visit, run: Run[Any]) -> dict[str, Any] | None:
    """The run's result, unless the client leaves, the server stops or time runs out first."""
    deadline = time.monotonic() + MAX_WAIT
    result = asyncio.ensure_future(run.result())
    try:
        while not (await asyncio.wait([result], timeout=1))[0]:
            if AppStatus.should_exit or time.monotonic() > deadline or await visit.request.is_disconnected():
                return None
    finally:
        result.cancel()
    return result.result().outcome.model_dump(mode="json")


async def _session(visit: Visit, session_id: str) -> list[RunState]:
    stored = await visit.runtime.engine.store(ReadSession(session_id=session_id))
    if not stored.events:
        raise access.missing(session_id, owns_session)
    return [family.root for family in fold(decode_lines(stored.events))]
