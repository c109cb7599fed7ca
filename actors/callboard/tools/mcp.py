"""An MCP server's tools, as tools like any other."""

import base64
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mcp import types

from callboard_protocol.chat import File
from callboard_protocol.codec import as_text, dumps, loads, plain
from callboard_protocol.errors import Invalid, ToolError

from ..spec.mcp import MCP
from ..spec.tool import Tool, ToolOptions
from .arguments import Validator
from .mcp_connection import Connection

log = logging.getLogger("callboard")


class Server:
    """`tools` is what the server listed when last connected to, and `on_change` hears when that has changed."""

    def __init__(self, source: MCP, on_change: Callable[[], None]) -> None:
        self.tools: list[Tool] = []
        self.connection = Connection(source, self._relisted)
        self._source, self._on_change = source, on_change
        self._listed: Sequence[types.Tool] | None = None

    async def open(self) -> None:
        await self.connection.open()
        names = {listed.name for listed in self._listed or ()}
        if unknown := sorted({*(self._source.allow or ()), *self._source.per_tool} - names):
            raise Invalid(f"{self._source} has no tool {', '.join(map(repr, unknown))}")

    def _relisted(self, listing: Sequence[types.Tool]) -> None:
        before, self._listed = self._listed, listing
        if listing != before:
            allowed = (one for one in listing if self._source.allow is None or one.name in self._source.allow)
            self.tools = [tool for tool in map(self._tool, allowed) if tool is not None]
            if before is not None:
                self._on_change()

    def _tool(self, listed: types.Tool) -> Tool | None:
        source, hints = self._source, listed.annotations
        harmless = bool(source.trusted and hints and (hints.read_only_hint or hints.idempotent_hint))
        options: ToolOptions = {"idempotent": harmless, **source.options, **source.per_tool.get(listed.name, {})}
        try:
            tool = Tool(
                name=source.prefix + listed.name,
                description=listed.description or "",
                parameters=listed.input_schema,
                handler=partial(self._call, listed.name),
                **options,
            )
            Validator(tool)
        except Invalid as error:  # one bad tool is no reason to lose the server's others
            log.warning("Leaving out a tool of %s: %s", source, error)
            return None
        return tool

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        result, secrets = await self.connection.call(name, arguments), self.connection.secrets
        parts = [_part(block) for block in result.content]
        text = "\n".join(part for part in parts if isinstance(part, str))
        files = [part for part in parts if isinstance(part, File)]
        if result.is_error:
            raise ToolError(secrets.redact(text or as_text(plain(result.structured_content or "The tool failed."))))
        value: Any = secrets.strip(text)
        # Python servers wrap a string as {"result": ...}, and a string should reach the model unchanged.
        if result.structured_content not in (None, {"result": text}):
            value = loads(secrets.strip(dumps(plain(result.structured_content))))
        return [value, *files] if files else value


def _part(block: types.ContentBlock) -> str | File:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _file(block.data, block.mime_type)
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}: {block.uri}]"
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return _file(block.resource.blob, block.resource.mime_type or "application/octet-stream")


def _file(encoded: str, media_type: str) -> str | File:
    try:
        return File(data=base64.b64decode(encoded), media_type=media_type)
    except ValueError:  # the tool has run, so this is no reason to call it a failure
        return f"[unreadable {media_type} content]"
