"""What every route does before and after its own work: authenticate, bound, parse, and name errors."""

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

import pydantic_core
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from callboard_protocol import codec, errors

from ..observe.redact import Redact, redacted
from ..observe.stats import Stats
from ..runtime import Run, Runtime
from ..runtime.ids import Id
from . import access
from .access import Authenticate, Caller, Forbidden, Role

log = logging.getLogger("callboard")
Shape = TypeVar("Shape", bound=BaseModel)

BODY_TIMEOUT = 60
MAX_REQUESTS = 20_000
MAX_REQUESTS_A_USER = 100
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STATUSES = {
    Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.SessionBusy: 409,
    errors.Invalid: 422,
    errors.Blocked: 422,
    errors.Overloaded: 429,
}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Refused(errors.CallboardError):
    """An error that exists only in HTTP."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


@dataclass
class Service:
    """What the routes of one app share."""

    runtime: Runtime
    authenticate: Authenticate
    agents: Collection[str]
    redact: Redact | None
    max_body: int
    stats: Stats
    open_requests: int = 0
    by_user: Counter[str | None] = field(default_factory=Counter)


@dataclass
class Visit:
    """One authenticated request."""

    service: Service
    runtime: Runtime
    request: Request
    caller: Caller

    @property
    def by(self) -> str:
        return self.caller.user_id or "operator"

    async def find(self, name: str, visible: access.Lookup) -> str:
        return await access.find(self.runtime, self.caller, name, visible)

    async def run(self, role: Role = "user", visible: access.Lookup = access.owns_run) -> Run[Any]:
        """The run in the path. Another's is not found whatever the role, so that 403 gives nothing away."""
        run = await self.runtime.get(await self.find(self.request.path_params["run_id"], visible))
        self.caller.require(role, "do this")
        return run

    async def session_id(self) -> str:
        return await self.find(self.request.path_params["session_id"], access.owns_session)


@dataclass(frozen=True)
class Operation:
    """A route. Its handler's `query` and `body` parameters are parsed by their annotations."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    gives: type | str
    """The shape of the answer, or its media type."""
    query: type[BaseModel] | None
    body: type[BaseModel] | None

    @classmethod
    def of(cls, route: str, handler: Callable[..., Awaitable[Any]], gives: type | str) -> "Operation":
        method, path = route.split()
        hints = get_type_hints(handler)
        return cls(method, path, handler, gives, hints.get("query"), hints.get("body"))


class Endpoint:
    """The ASGI app of one operation."""

    def __init__(self, service: Service, operation: Operation) -> None:
        self._service = service
        self._operation = operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        try:
            caller = await self._admit(request)
        except errors.CallboardError as error:
            return await self._problem(error)(scope, receive, send)
        service.open_requests += 1
        service.by_user[caller.user_id] += 1
        try:
            response = await self._answer(Visit(service, service.runtime, request, caller))
            await response(scope, receive, send)
        finally:
            service.open_requests -= 1
            service.by_user[caller.user_id] -= 1
            if not service.by_user[caller.user_id]:
                del service.by_user[caller.user_id]

    async def _admit(self, request: Request) -> Caller:
        service = self._service
        found: Any
        if inspect.iscoroutinefunction(service.authenticate):
            found = service.authenticate(request)
        else:
            found = await run_in_threadpool(service.authenticate, request)
        found = await found if inspect.isawaitable(found) else found
        if not found:
            raise Refused(401, "unauthenticated", "the request's credentials are missing or wrong")
        if found is True or not isinstance(found, Caller | Id):  # True must not become a user whom all share
            raise TypeError(f"authenticate must return a Caller, a user id or None, not {type(found).__name__}")
        caller = found if isinstance(found, Caller) else Caller(str(found))
        greedy = not caller.has("operator") and service.by_user[caller.user_id] >= MAX_REQUESTS_A_USER
        if greedy or service.open_requests >= MAX_REQUESTS:
            raise errors.Overloaded("too many requests and streams are open; try again later")
        return caller

    async def _answer(self, visit: Visit) -> Response:
        operation, request = self._operation, visit.request
        try:
            given: dict[str, BaseModel] = {}
            if operation.body is not None:
                given["body"] = parsed(operation.body, await _read_json(request, self._service.max_body))
            if operation.query is not None:
                given["query"] = parsed(operation.query, dict(request.query_params))
            answer = await operation.handler(visit, **given)
        except errors.CallboardError as error:
            return self._problem(error)
        return answer if isinstance(answer, Response) else json_response(answer)

    def _problem(self, error: errors.CallboardError) -> Response:
        status = error.status if isinstance(error, Refused) else _STATUSES.get(type(error), 503)
        message = str(error)
        if status == 503 and not isinstance(error, errors.Closed):  # it may name paths and hosts
            log.error("%s %s failed: %s", self._operation.method, self._operation.path, error)
            message = "the request could not be served; the server's log has the cause"
        return problem(status, error.code, redacted(message, self._service.redact))


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content), status, HEADERS | (headers or {}), "application/json")


def problem(status: int, code: str, message: str, headers: dict[str, str] | None = None) -> Response:
    content = {"error": {"code": code, "message": codec.clean(message)}}
    return json_response(content, status, headers or _ADVICE.get(status))


def parsed(shape: type[Shape], value: Any) -> Shape:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:5]
        named = (f"{'.'.join(map(str, fault['loc']))[:100] or 'the body'}: {fault['msg']}" for fault in faults)
        raise errors.Invalid("; ".join(named)) from None


async def _read_json(request: Request, limit: int) -> Any:
    headers = request.headers
    # Another site's page can make a browser post with its cookies, but with neither of these headers.
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if not is_json and not headers.get("authorization", "").lower().startswith("bearer "):
        raise Refused(415, "unsupported_media_type", "send the header Content-Type: application/json")
    try:
        value = codec.loads(await _read(request, limit) or b"{}")
    except ValueError as error:
        raise Refused(400, "malformed", f"the body is not valid JSON: {error}") from None
    level = [value]
    for _ in range(codec.MAX_DEPTH):  # anything deeper would be stored cut short
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [item for items in nested for item in items]):
            return value
    raise Refused(400, "malformed", f"the body is nested more than {codec.MAX_DEPTH} levels deep")


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    declared = request.headers.get("content-length", "")
    try:
        if not (declared.isdecimal() and int(declared) > limit):
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        break
                else:
                    return bytes(body)
    except (TimeoutError, ClientDisconnect):
        raise Refused(408, "timeout", f"the body did not arrive within {BODY_TIMEOUT} s") from None
    raise Refused(413, "too_large", f"the body is over the limit of {limit} bytes")
