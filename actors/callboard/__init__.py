"""Callboard runs LLM agents inside a Python backend. The model proposes; the runtime decides, records and acts."""

from callboard_protocol.chat import ChatMessage, File, Usage
from callboard_protocol.errors import (
    Blocked,
    CallboardError,
    Closed,
    Conflict,
    Invalid,
    ModelError,
    NotFound,
    Overloaded,
    RunFailed,
    SessionBusy,
    StoreError,
    ToolError,
)
from callboard_protocol.events import Event
from callboard_protocol.plan import Check, Plan, Step
from callboard_protocol.transitions import RunStatus

from .kernel import Actor, handles
from .plugins import Subprocess, Wrapper, serve_stdio
from .runtime import BlockingRuntime, Result, Run, Runtime
from .runtime.cast import builtin_actor
from .spec.agent import Agent
from .spec.compaction import Compaction, KeepFields, KeepLast, ShrinkResults, Summarise
from .spec.hooks import Hooks, RunContext
from .spec.mcp import MCP
from .spec.model import LocalModel, Model
from .spec.prices import Price
from .spec.tool import Tool, tool
from .spec.tool_context import Deferred, ToolContext
from .tools import Toolset

__all__ = [
    "MCP",
    "Actor",
    "Agent",
    "Blocked",
    "BlockingRuntime",
    "CallboardError",
    "ChatMessage",
    "Check",
    "Closed",
    "Compaction",
    "Conflict",
    "Deferred",
    "Event",
    "File",
    "Hooks",
    "Invalid",
    "KeepFields",
    "KeepLast",
    "LocalModel",
    "Model",
    "ModelError",
    "NotFound",
    "Overloaded",
    "Plan",
    "Price",
    "Result",
    "Run",
    "RunContext",
    "RunFailed",
    "RunStatus",
    "Runtime",
    "SessionBusy",
    "ShrinkResults",
    "Step",
    "StoreError",
    "Subprocess",
    "Summarise",
    "Tool",
    "ToolContext",
    "ToolError",
    "Toolset",
    "Usage",
    "Wrapper",
    "builtin_actor",
    "handles",
    "serve_stdio",
    "tool",
]
