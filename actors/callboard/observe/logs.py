"""Events as JSON log lines."""

import json
import sys
from datetime import UTC, datetime
from typing import Any, TextIO

from callboard_protocol.events import Event
from callboard_protocol.messages.observer import Observe

from ..kernel import Actor, handles
from .redact import Redact, redacted
from .threads import in_thread

# What may be shown is listed, so that a field added to an event is content until someone says otherwise.
PLAIN_FIELDS = {
    *("agent", "user_id", "parent_id", "call_id", "name", "child", "handoff", "by"),
    *("status", "code", "scope", "previous", "version", "approved", "idempotent", "tokens"),
}


class JsonLogs(Actor):
    """An observer that writes one line of JSON for each event.

    Args:
        stream: Where to write, by default stderr.
        content: Include whole payloads: inputs, replies, arguments, results and the text of errors.
        redact: Applied to every string before it is written.
    """

    role = "observer"

    def __init__(self, stream: TextIO | None = None, *, content: bool = False, redact: Redact | None = None) -> None:
        self._stream, self._content, self._redact = stream, content, redact

    @handles
    async def observe(self, batch: Observe) -> None:
        await in_thread(self._write, batch.events)

    def _write(self, events: tuple[Event, ...]) -> None:
        stream = self._stream or sys.stderr
        stream.write("".join(json.dumps(self._record(event)) + "\n" for event in events))
        stream.flush()

    def _record(self, event: Event) -> dict[str, Any]:
        record = {
            "run_id": event.run_id,
            "session_id": event.session_id,
            "step": event.step,
            "payload": event.payload if self._content else _without_content(event.payload),
        }
        return {
            "time": datetime.fromtimestamp(event.timestamp, UTC).isoformat(timespec="microseconds"),
            "type": event.type,
            "seq": event.seq,
            **{name: redacted(value, self._redact) for name, value in record.items()},
        }


def _without_content(payload: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in payload.items() if name in PLAIN_FIELDS and value is not None}
    if reply := payload.get("reply"):
        kept["reply"] = {name: reply[name] for name in ("model", "finish", "usage")}
    for name in ("error", "reason", "problem"):
        if value := payload.get(name):
            kept[name] = {"code": value["code"]} if isinstance(value, dict) else value
    return kept
