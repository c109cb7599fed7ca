"""`runtime.memory`."""

import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from callboard_protocol.base import Message
from callboard_protocol.errors import Invalid
from callboard_protocol.ids import new_id
from callboard_protocol.messages.memory import Forget, Kind, Memory, Recall, Remember

R = TypeVar("R")
Id = str | int | uuid.UUID | None


class Memories:
    """With `user_id`, a user's long-term memories. With `session_id` as well, that session's short-term ones too."""

    def __init__(self, ask: Callable[[str, Any], Awaitable[Any]]) -> None:
        self._ask = ask

    async def remember(
        self, text: str, *, user_id: Id = None, session_id: Id = None, kind: Kind = "fact", id: str | None = None
    ) -> Memory:
        """Keep a memory: for the session if one is named, or else for the user. A known `id` is replaced."""
        fields = {"text": text, "kind": kind, "id": new_id("mem") if id is None else id}
        return await self._send(Remember, user_id, session_id, long_term=session_id is None, **fields)

    async def recall(
        self,
        query: str = "",
        *,
        user_id: Id = None,
        session_id: Id = None,
        kinds: Kind | Iterable[Kind] = (),
        limit: int = 5,
    ) -> list[Memory]:
        """The best matches, best first. With no query, the latest."""
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return list(await self._send(Recall, user_id, session_id, query=query, kinds=kinds, limit=limit))

    async def update(
        self, id: str, text: str, *, user_id: Id = None, session_id: Id = None, kind: Kind | None = None
    ) -> Memory:
        """Change a memory's text, and its kind if one is given. Raises `NotFound`."""
        return await self._send(Remember, user_id, session_id, id=id, text=text, kind=kind, existing=True)

    async def forget(self, id: str, *, user_id: Id = None, session_id: Id = None) -> bool:
        """Delete one memory, and say whether there was one."""
        if id is None:
            raise Invalid("forget needs a memory's id; to delete them all, use clear")
        return bool(await self._send(Forget, user_id, session_id, id=id))

    async def clear(self, *, user_id: Id = None, session_id: Id = None) -> int:
        """Delete all of the session's memories if one is named, or else all of the user's. Gives their number."""
        return await self._send(Forget, user_id, session_id)

    async def _send(self, shape: type[Message[R]], user_id: Id, session_id: Id, **fields: Any) -> R:
        ids = {"user_id": user_id, "session_id": session_id}
        scope = {name: str(value) if isinstance(value, int | uuid.UUID) else value for name, value in ids.items()}
        try:
            message = shape.model_validate({"scope": scope, **fields})
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        reply: R = await self._ask("memory", message)
        return reply
