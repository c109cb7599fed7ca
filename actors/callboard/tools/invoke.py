"""Running one call. Nothing that a tool does gets past here, except the cancellation that we asked for."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from callboard_protocol.messages.tools import ToolOutcome

from ..spec import usercode
from ..spec.tool import Tool
from ..spec.tool_context import ToolContext, note
from . import outcomes


async def invoke(tool: Tool, arguments: dict[str, Any], context: ToolContext | None) -> ToolOutcome:
    if tool.signature is not None and tool.signature.context_parameter is not None:
        arguments[tool.signature.context_parameter] = context
    try:
        if tool.signature is None:
            bound = partial(tool.handler, arguments, *([context] if tool.takes_context else []))
            value = await (bound() if tool.is_async else _run_blocking(bound))
        else:
            value = await (
                tool.handler(**arguments) if tool.is_async else _run_blocking(partial(tool.handler, **arguments))
            )
    except BaseException as error:
        if usercode.is_cancellation(error):
            raise
        outcome = outcomes.from_error(tool.name, error)
    else:
        outcome = outcomes.from_value(value)
        if tool.check is not None and outcome.status == "ok":
            outcome = outcome.model_copy(update={"check": await usercode.judge(tool.check, value)})
    if context is None and not tool.pin:
        return outcome
    pins = context.pins if context is not None else {}
    if tool.pin and outcome.status == "ok" and isinstance(outcome.output, dict):
        pins |= {field: note(outcome.output[field]) for field in tool.pin if field in outcome.output}
    return outcome.model_copy(update={"pins": dict(pins)}) if pins else outcome


async def _run_blocking(function: Callable[[], Any]) -> Any:
    thread = asyncio.ensure_future(usercode.in_thread(function))
    try:
        value, error = await asyncio.shield(thread)
    except asyncio.CancelledError:
        # A thread cannot be stopped. Waiting on keeps its permit taken and brings in its late result. A second
        # cancellation, when the runtime closes, gives up.
        value, error = await thread
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value
