"""Putting the routes, the OpenAPI document and the viewer together."""

import contextlib
import functools
from collections.abc import AsyncIterator, Collection
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callboard_protocol.errors import CallboardError, Invalid

from ..observe.redact import Redact
from ..observe.stats import Stats
from ..runtime import Runtime
from ..spec.checks import require_whole
from . import openapi
from .access import Authenticate
from .endpoint import HEADERS, Endpoint, Service, json_response, problem
from .routes import OPERATIONS

MAX_BODY = 4 * 2**20
_STATIC = Path(__file__).with_name("static")
# Spelt out, because a system's own table may call JavaScript plain text, which a browser will not run.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
}


def create_app(
    runtime: Runtime,
    *,
    authenticate: Authenticate,
    agents: Collection[str] | None = None,
    redact: Redact | None = None,
    viewer: bool = True,
    max_body: int = MAX_BODY,
) -> Starlette:
    """The HTTP API of a runtime.

    Served by itself, the app opens and closes the runtime. A mounted app gets no lifespan events, so its host
    must do that.

    Args:
        authenticate: A function of the Starlette request, sync or async, that gives a `Caller`, a user's id, or
            None to refuse it.
        agents: Names of those that users may start. By default those given to the runtime, and not the
            sub-agents and handoffs that came with them.
        redact: Applied to all content that the app shows. Live tokens and files are then withheld.
        viewer: Serve the viewer's files at the app's root. They hold no data.
        max_body: Bytes that a request's body may have.
    """
    if not callable(authenticate):
        raise Invalid("authenticate must be a function of the request; for one shared token, pass bearer(token)")
    require_whole("the server", max_body=max_body)
    offered = runtime.entry_points if agents is None else frozenset(agents)
    if strangers := offered - runtime.agents.keys():
        raise Invalid(f"agents must name agents of the runtime, and it has no {min(map(repr, strangers))}")
    service = Service(runtime, authenticate, offered, redact, max_body, Stats(runtime))

    async def health(request: Request) -> Response:
        if not _is_open(runtime):
            return problem(503, "closed", "the runtime is not open; the host of a mounted app must open it")
        return json_response({"status": "ok"})

    @contextlib.asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if _is_open(runtime) else runtime:
            yield

    routes = [
        Route(one.path.replace("_id}", "_id:path}"), Endpoint(service, one), methods=[one.method]) for one in OPERATIONS
    ]
    routes += [Route("/healthz", health), Route("/openapi.json", _describe)]
    if viewer:
        routes += [Route("/", _page), Route("/static/{name}", _static)]
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _unrouted})


def _is_open(runtime: Runtime) -> bool:
    try:
        return runtime.engine.accepting
    except CallboardError:
        return False


@functools.cache
def _document() -> dict[str, Any]:
    return openapi.document(OPERATIONS)


async def _describe(request: Request) -> Response:
    return json_response(_document() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


@functools.cache
def _files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in _STATIC.iterdir() if file.suffix in _MEDIA_TYPES}


async def _page(request: Request) -> Response:
    # A browser would otherwise find the modules one level of imports at a time.
    modules = ", ".join(f"<static/{name}>; rel=modulepreload" for name in _files() if name.endswith(".js"))
    return Response(_files()["index.html"], 200, _PAGE_HEADERS | {"Link": modules}, "text/html")


async def _static(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _files():
        raise HTTPException(404)
    return Response(_files()[name], 200, _PAGE_HEADERS, _MEDIA_TYPES[Path(name).suffix])


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return problem(error.status_code, "http_error", str(error.detail), dict(error.headers or {}))
