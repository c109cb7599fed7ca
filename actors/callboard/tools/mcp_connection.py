"""Staying connected to one MCP server, and knowing whether a failed call can have reached it.

Each connection is opened and closed by one task, as the SDK's cancel scopes require. No exception of the SDK's leaves
this module, even as a cause, since its text may hold a credential.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from callboard_protocol.errors import Invalid, ToolError
from callboard_protocol.wire import MAX_LINE

from ..spec.mcp import MCP
from ..spec.secrets import Secrets

log = logging.getLogger("callboard")

MAX_PAGES = 1_000
CLOSING_GRACE = 10.0
SHORTEST_SECRET_SEGMENT = 16
_NOISY_LOGGERS = ("httpx2", "httpcore2.http11", "mcp.client.streamable_http", "mcp.client.stdio")
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
# The SDK makes these up itself when it gets no answer that it can read.
_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST)

_statuses: ContextVar[list[int]] = ContextVar("statuses")
"""The HTTP statuses of the call in hand, which the SDK does not report."""


class ConnectionLost(ConnectionError):
    """The server may have acted on the call."""


class _Session:
    """One connection, from when it is wanted."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.failure = "the runtime is closing"
        self.settled = asyncio.Event()
        """Connected, or failed to."""
        self.over = asyncio.Event()


class Connection:
    def __init__(self, source: MCP, on_listing: Callable[[Sequence[types.Tool]], None]) -> None:
        self.secrets = _secrets_of(source)
        self._source, self._on_listing = source, on_listing
        self._session = _Session()
        self._owners: set[asyncio.Task[None]] = set()
        self._session.over.set()

    async def open(self) -> None:
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).addFilter(self.secrets)
        session = await self._connected()
        if session.client is None:
            raise Invalid(f"cannot connect to {self._source}: {session.failure}", code="mcp_unavailable")

    async def close(self) -> None:
        self._session.over.set()
        if self._owners:
            patience = CLOSING_GRACE if self._session.settled.is_set() else 0
            for owner in (await asyncio.wait(self._owners, timeout=patience))[1]:
                owner.cancel()
            await asyncio.gather(*self._owners, return_exceptions=True)
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).removeFilter(self.secrets)

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Raises `ToolError` if the call certainly failed, and `ConnectionLost` if nobody knows."""
        for _ in range(2):  # again only if it was not sent
            session = await self._connected()
            if session.client is None:
                why = session.failure
                break
            statuses: list[int] = []
            _statuses.set(statuses)
            try:
                return await session.client.call_tool(name, arguments)
            except Exception as error:
                failure = error
            why = self._describe(failure, statuses)
            if isinstance(failure, SessionNotFoundError):
                session.over.set()
            elif _was_refused(failure, statuses):
                raise ToolError(f"The MCP server refused the call: {why}", code="mcp_error")
            elif statuses or not isinstance(failure.__cause__, _NEVER_CONNECTED):
                if isinstance(failure, ConnectionClosedError) and self._source.url is None:
                    session.over.set()
                raise ConnectionLost(f"{self._source}: {why}")
        raise ToolError(f"Not run: the MCP server cannot be reached ({why}).", code="mcp_unavailable")

    async def _connected(self) -> _Session:
        if self._session.over.is_set():
            self._session = _Session()
            owner = asyncio.create_task(self._own(self._session))
            self._owners.add(owner)
            owner.add_done_callback(self._owners.discard)
        session = self._session
        await session.settled.wait()
        return session

    async def _own(self, session: _Session) -> None:
        statuses: list[int] = []
        _statuses.set(statuses)
        transport = self._http() if self._source.url else self._stdio(session)
        try:
            with anyio.fail_after(self._source.connect_timeout) as clock:
                # A result that misses its own schema is still the result of a tool that ran.
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    self._on_listing(await _list_tools(client))
                    clock.deadline, session.client = float("inf"), client
                    session.settled.set()
                    await session.over.wait()
        except Exception as error:
            session.failure = self._describe(error, statuses)
            log.warning("The connection to %s failed: %s", self._source, session.failure)
        finally:
            session.over.set()
            session.settled.set()

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                _statuses.get([]).append(response.status_code)

        async with (
            httpx2.AsyncClient(
                headers=self._source.headers,
                timeout=httpx2.Timeout(None, connect=self._source.connect_timeout),  # each tool has its own clock
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [note]},
            ) as http,
            streamable_http_client(
                self._source.url or "", http_client=http, keep_open_on_network_error=True, max_sse_event_size=MAX_LINE
            ) as streams,
        ):
            yield streams

    @contextlib.asynccontextmanager
    async def _stdio(self, session: _Session) -> AsyncIterator[Any]:
        """Sees the server exit between calls, so that the next one is not sent into the void."""
        program, *arguments = self._source.command
        server = StdioServerParameters(command=program, args=arguments, env=self._source.env, cwd=self._source.cwd)
        sink, heard = anyio.create_memory_object_stream[Any]()

        async def listen() -> None:
            with sink, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await sink.send(message)
            session.over.set()

        # With no `errlog` the server shares our stderr, whatever `sys.stderr` has been replaced with.
        async with stdio_client(server, errlog=cast(Any, None)) as (read, write), anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            with heard:
                yield heard, write
            tasks.cancel_scope.cancel()

    def _describe(self, error: BaseException, statuses: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) if isinstance(error, MCPError | Invalid) else str(getattr(error, "strerror", None) or "")
        status = f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 300 else ""
        return self.secrets.redact(text or type(error).__name__)[:2_000] + status


async def _list_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise Invalid(f"its list of tools has more than {MAX_PAGES} pages")


def _was_refused(error: Exception, statuses: list[int]) -> bool:
    """Whether the server itself said no. A gateway's error says nothing of what went on behind it."""
    status = statuses[-1] if statuses else 200
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError):
        return False
    return error.code not in _NO_ANSWER if status == 200 else 300 <= status < 500 and status != 408


def _secrets_of(source: MCP) -> Secrets:
    secrets, url = Secrets(), urlsplit(source.url or "")
    for name, value in [*source.headers.items(), *source.env.items(), *parse_qsl(url.query)]:
        secrets.add(name, value)
    segments = [part for part in url.path.split("/") if len(part) >= SHORTEST_SECRET_SEGMENT]
    for value in filter(None, [url.username, url.password, url.query, *segments]):
        secrets.add("", value)
        secrets.add("", unquote(value))
    return secrets
