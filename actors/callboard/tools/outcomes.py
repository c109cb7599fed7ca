"""Whatever a tool returned or raised, as an outcome that a model can act on."""

import errno
import logging
import re
from typing import Any

from callboard_protocol.base import trusted
from callboard_protocol.chat import File
from callboard_protocol.codec import as_text, clean, plain
from callboard_protocol.errors import Invalid, ToolError
from callboard_protocol.files import describe, take_files
from callboard_protocol.messages.tools import ToolOutcome

from ..spec.tool_context import Deferred

log = logging.getLogger("callboard")

MAX_STORED_CHARS = 64_000_000

# Every client library has its own classes for these, and we import none of them.
_NO_ANSWER = re.compile(
    "Timeout|TimedOut|DeadlineExceeded|Connection|Transport|Network|Disconnect|Cancelled|KeyboardInterrupt"
    "|IncompleteRead|ProtocolError|ChunkedEncoding|ClientPayload|BadStatusLine|EOFError|EndOfStream"
    "|BrokenResource|ClosedResource|SSLError|gaierror|RpcError"
)
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_GATEWAY_STATUSES = (408, 502, 503, 504)
_outcome = trusted(ToolOutcome)


def from_value(value: Any) -> ToolOutcome:
    if type(value) is str and len(value) <= MAX_STORED_CHARS:
        return _outcome(output=clean(value))
    if isinstance(value, Deferred):
        return ToolOutcome(status="deferred", output=plain(value.note))
    files: tuple[File, ...] = ()
    try:
        value, files = take_files(value)
    except Invalid as error:  # the tool has run, so this is no reason to call it a failure
        value = f"[The tool ran, but its result was not kept: {error}]"
    if files and value is None:
        value = "\n".join(describe(file.ref) for file in files)
    output = plain(value)
    if len(text := as_text(output)) > MAX_STORED_CHARS:
        output = f"{text[:MAX_STORED_CHARS]}\n[{len(text) - MAX_STORED_CHARS} more characters were not kept]"
    return _outcome(output=output, files=files)


def from_error(tool: str, error: BaseException) -> ToolOutcome:
    if isinstance(error, ToolError):
        return ToolOutcome(status="error", code=as_text(plain(error.code)), output=as_text(plain(error)))
    log.error("Tool %r raised", tool, exc_info=error)
    name = type(error).__name__
    try:
        in_doubt = _gave_no_answer(error, set())
    except Exception:  # its attributes are not what they seem
        in_doubt = True
    if in_doubt:
        return ToolOutcome(status="unknown", code="transport", output=f"the tool raised {name}")
    return ToolOutcome(status="error", code="exception", output=f"The tool raised {name}.")


def _gave_no_answer(error: BaseException | None, seen: set[int]) -> bool:
    """Whether a timeout or a broken connection lies behind `error`, so that a request may have got through."""
    if error is None or id(error) in seen:
        return False
    seen.add(id(error))
    response = vars(error).get("response", error)
    return (
        any(_NO_ANSWER.search(kind.__name__) for kind in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS)
        or any(getattr(response, name, None) in _GATEWAY_STATUSES for name in ("status_code", "status"))
        or any(
            _gave_no_answer(inner, seen)
            for inner in (
                error.__cause__,
                error.__context__,
                *error.args,
                *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
            )
            if isinstance(inner, BaseException)
        )
    )
