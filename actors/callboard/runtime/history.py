"""A session's messages: reading them out, and bringing them in from elsewhere."""

from collections.abc import Iterable, Mapping
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import ChatMessage, ToolCall
from callboard_protocol.codec import as_text, plain
from callboard_protocol.errors import Invalid, NotFound
from callboard_protocol.fold import fold
from callboard_protocol.ids import new_id
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.store import ReadSession
from callboard_protocol.session import transcript
from callboard_protocol.transitions import RunStatus

from .engine import Engine
from .starting import creation

IMPORTER = "(imported history)"


async def read(engine: Engine, session_id: str) -> list[ChatMessage]:
    stored = await engine.store(ReadSession(session_id=session_id))
    if not stored.events:
        raise NotFound(f"there is no session {session_id!r}")
    return [message for family in fold(decode_lines(stored.events)) for message in transcript(family.root)]


async def bring_in(
    engine: Engine, session_id: str, user_id: str | None, messages: Iterable[ChatMessage | Mapping[str, Any]]
) -> None:
    """History is stored as a run that has already completed."""
    first = ev.RunStart(run_id=new_id("run"), session_id=session_id, user_id=user_id, agent=IMPORTER)
    facts = [
        ev.History(messages=_valid(messages, first.run_id[-6:])),
        ev.Transition(scope="run", previous="queued", status="running"),
        ev.Transition(scope="run", previous="running", status="completed"),
        ev.RunEnd(status=RunStatus.COMPLETED),
    ]
    create = creation(first, [(None, fact) for fact in facts], take=False, on_busy="reject", room=0)
    await engine.store(create)


def _valid(given: Iterable[ChatMessage | Mapping[str, Any]], salt: str) -> tuple[ChatMessage, ...]:
    """Messages in which every call has a new, unique id and exactly one result, in call order."""
    messages: list[ChatMessage] = []
    waiting: list[tuple[str, int]] = []
    for number, raw in enumerate(given, 1):
        message = raw if isinstance(raw, ChatMessage) else _from_chat_completions(raw, number)
        if message is None:
            continue
        if message.role == "tool":
            match = next((entry for entry in waiting if entry[0] == message.call_id), None)
            if match is None:
                raise Invalid(f"message {number} answers call {message.call_id!r}, which is not waiting for a result")
            waiting.remove(match)
            update = {"content": message.content, "is_error": message.is_error}
            messages[match[1]] = messages[match[1]].model_copy(update=update)
        elif message.content.strip() or message.calls:
            calls = [c.model_copy(update={"id": f"call_{salt}_{number}_{i}"}) for i, c in enumerate(message.calls)]
            messages.append(ChatMessage(role=message.role, content=message.content, calls=tuple(calls)))
            waiting = [(call.id, len(messages) + index) for index, call in enumerate(message.calls)]
            missing = "The result of this call was not recorded."
            messages += (ChatMessage(role="tool", call_id=c.id, name=c.name, content=missing) for c in calls)
    if not messages:
        raise Invalid("there are no messages to import")
    return tuple(ChatMessage.model_validate(plain(message)) for message in messages)


def _from_chat_completions(raw: Any, number: int) -> ChatMessage | None:
    try:
        raw = plain(raw)
        if raw["role"] in ("system", "developer"):  # instructions belong to the agent
            return None
        content = raw.get("content") or ""
        if isinstance(content, list):
            content = "\n".join(part if isinstance(part, str) else part["text"] for part in content)
        calls = [
            ToolCall(
                id=call.get("id") or "",
                name=call["function"]["name"],
                arguments=as_text(call["function"].get("arguments") or {}),
            )
            for call in raw.get("tool_calls") or ()
        ]
        call_id = raw.get("tool_call_id") or ""
        return ChatMessage(role=raw["role"], content=as_text(content), calls=tuple(calls), call_id=call_id)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Invalid(
            f"message {number} is not a Chat Completions message with a role of user, assistant or tool "
            f"and content that is all text ({type(error).__name__}: {str(error)[:100]})"
        ) from None
