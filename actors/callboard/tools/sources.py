"""Tools that are known only once the runtime is open: those of MCP servers and of `toolset` actors."""

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from callboard_protocol.errors import Invalid
from callboard_protocol.messages.tools import ListTools

from ..kernel import System
from ..spec.agent import Agent
from ..spec.extras import require
from ..spec.mcp import MCP
from .offered import OfferedTool
from .toolbox import Toolbox

if TYPE_CHECKING:
    from .mcp import Server

log = logging.getLogger("callboard")


class Sources:
    """Replaces an agent's entry in `toolboxes` when, and only when, its tools change."""

    def __init__(self, agents: Mapping[str, Agent[Any]], toolboxes: dict[str, Toolbox]) -> None:
        self._toolboxes = toolboxes
        self._own = dict(toolboxes)
        self._wanted = {name: [one for one in agent.tools if isinstance(one, MCP)] for name, agent in agents.items()}
        self._servers: dict[MCP, Server] = {}
        self._offered: dict[str, list[OfferedTool]] = {}

    async def open(self, system: System) -> None:
        toolsets = [address for address in system.cells if address.startswith("toolset#")]
        for agent in self._own:
            self._offered[agent] = [
                OfferedTool(system, address, spec)
                for address in toolsets
                for spec in await system.ask(address, ListTools(agent=agent))
            ]
        try:
            await self._connect()
            self._fill()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        servers, self._servers = self._servers, {}
        await asyncio.gather(*(server.connection.close() for server in servers.values()))

    async def _connect(self) -> None:
        if sources := dict.fromkeys(source for some in self._wanted.values() for source in some):
            await asyncio.to_thread(require, "mcp", "mcp")  # it takes a second to import
            from .mcp import Server

            self._servers = {source: Server(source, self._refill) for source in sources}
            for fault in await asyncio.gather(*(s.open() for s in self._servers.values()), return_exceptions=True):
                if fault is not None:
                    raise fault

    def _fill(self) -> None:
        for agent, own in self._own.items():
            served = (tool for source in self._wanted[agent] for tool in self._servers[source].tools)
            tools = [*own.tools, *served, *self._offered[agent]]
            if tools != self._toolboxes[agent].tools:
                self._toolboxes[agent] = Toolbox(agent, tools)

    def _refill(self) -> None:
        try:
            self._fill()
        except Invalid as error:
            log.error("Ignoring an MCP server's new list of tools: %s", error)
