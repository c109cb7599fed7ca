"""Naming an MCP server as a source of tools."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike, fspath
from typing import Unpack
from urllib.parse import urlsplit

from callboard_protocol.errors import Invalid

from .agent import ToolSource
from .checks import require_positive
from .model import is_http_url
from .tool import Tool, ToolOptions


class MCP(ToolSource):
    """The tools of an MCP server. Each open runtime keeps one connection to it, whichever agents share it.

    Args:
        command: Starts a server that speaks on stdio. It inherits only basics such as `PATH`, and gets `env`.
        url: A Streamable HTTP server, which is sent `headers`.
        allow: The server's tools to offer, by default all.
        prefix: Goes before each name, to keep two servers' tools apart.
        trusted: Believe the server when it says that a tool is read-only or idempotent.
        connect_timeout: Seconds to connect and list the tools.
        per_tool: Options for single tools, by the server's name for them.
        options: For every tool, as for `Tool`: `approval`, `authorize`, `timeout` and the rest.
    """

    def __init__(
        self,
        *,
        command: Sequence[str | PathLike[str]] | None = None,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Collection[str] | None = None,
        prefix: str = "",
        trusted: bool = False,
        connect_timeout: float = 30,
        per_tool: Mapping[str, ToolOptions] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if (command is None) == (url is None):
            raise Invalid("MCP takes either command=[...] or url=")
        if url is None and (isinstance(command, str) or not command):
            raise Invalid("the command of an MCP server is a list, such as ['python', 'server.py']")
        if url is not None and not is_http_url(url):
            raise Invalid("the url of an MCP server must be an http or https address")
        if (headers and url is None) or (url and (env or cwd)):
            raise Invalid("headers go with the url of an MCP server, and env and cwd with its command")
        if isinstance(allow, str):
            raise Invalid("allow is a list of tool names")
        require_positive("an MCP server", connect_timeout=connect_timeout)
        self.command, self.url = [fspath(part) for part in command or ()], url
        self.env, self.cwd, self.headers = dict(env or {}), fspath(cwd) if cwd else None, dict(headers or {})
        self.allow = None if allow is None else frozenset(allow)
        self.prefix, self.trusted, self.connect_timeout = prefix, trusted, connect_timeout
        self.options, self.per_tool = options, dict(per_tool or {})
        for given in (options, *self.per_tool.values()):
            Tool(name="of an MCP server", handler=print, **given)  # so that a bad option fails here

    def __repr__(self) -> str:
        # A URL's user, path and query, and a command's arguments, may all hold credentials.
        where = urlsplit(self.url).netloc.rpartition("@")[2] if self.url else self.command[0]
        return f"<MCP server {where}>"
