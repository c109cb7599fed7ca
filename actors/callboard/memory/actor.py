"""The `memory` role: checks what it is given, turns text into words and vectors, and asks the store."""

import asyncio
import logging
import math
from array import array
from collections.abc import Callable
from typing import Any

from callboard_protocol.codec import clean
from callboard_protocol.errors import CallboardError, Invalid
from callboard_protocol.ids import new_id
from callboard_protocol.messages import memory_store as stored
from callboard_protocol.messages.memory import Forget, Memory, Recall, Remember, Scope

from ..kernel import Actor, handles
from ..spec import usercode
from ..spec.checks import checked_name
from .words import words

log = logging.getLogger("callboard")

MAX_TEXT_CHARS = 2_000
MAX_QUERY_CHARS = 10_000
MAX_RESULTS = 1_000
EMBED_TIMEOUT = 20.0
CATCH_UP = 64
"""How many memories that lack a vector get one at each recall."""
FORGET_TIMEOUT = 3_600.0


class MemoryActor(Actor):
    """`embed` takes a list of texts and gives a vector for each. It may have a `name` and an `aclose`."""

    role = "memory"

    def __init__(self, embed: Callable[[list[str]], Any] | None = None) -> None:
        if embed is not None and not callable(embed):
            raise Invalid("embeddings must be a Model, a model's name, or a function from texts to vectors")
        self._embed = embed
        self._model = getattr(embed, "name", None) or getattr(embed, "__qualname__", type(embed).__name__)

    async def stop(self) -> None:
        if close := getattr(self._embed, "aclose", None):
            await close()

    @handles
    async def remember(self, message: Remember) -> Memory:
        _check(message.scope)
        if not message.existing and (message.scope.user_id if message.long_term else message.scope.session_id) is None:
            raise Invalid("a long-term memory needs a user_id, and a short-term one a session_id")
        if len(message.text) > MAX_TEXT_CHARS or not message.text.strip():
            raise Invalid(f"a memory must be text of 1 to {MAX_TEXT_CHARS} characters, and not blank")
        memory_id = new_id("mem") if message.id is None else checked_name(message.id, "a memory's id")
        message = message.model_copy(update={"text": clean(message.text)})
        vector = next(iter(await self._vectors([message.text])), None)
        put = stored.PutMemory(id=memory_id, request=message, words=words(message.text), vector=vector)
        return await self.system.insist("store", put)

    @handles
    async def recall(self, message: Recall) -> tuple[Memory, ...]:
        _check(message.scope)
        if len(message.query) > MAX_QUERY_CHARS:
            raise Invalid(f"the query has {len(message.query)} characters, and the limit is {MAX_QUERY_CHARS}")
        if not (0 < message.limit <= MAX_RESULTS and 0 <= message.preferences <= MAX_RESULTS):
            raise Invalid(f"limit must be from 1 to {MAX_RESULTS}")
        query, vector = clean(message.query).strip(), None
        if query and (made := await self._vectors([query[:MAX_TEXT_CHARS]])):
            [vector] = made
            await self._catch_up(message.scope, vector.space)
        request = message.model_copy(update={"query": query})
        find = stored.FindMemories(request=request, words=words(query), vector=vector)
        return await self.system.insist("store", find)

    @handles
    async def forget(self, message: Forget) -> int:
        _check(message.scope)
        try:
            if message.id is not None:
                checked_name(message.id, "id")
        except Invalid:
            return 0
        return await self.system.insist("store", stored.DropMemories(request=message), FORGET_TIMEOUT)

    async def _catch_up(self, scope: Scope, space: str) -> None:
        """Embed memories that were written with no model, with another, or while this one was down."""
        lacking = await self.system.insist("store", stored.ReadUnembedded(scope=scope, space=space, limit=CATCH_UP))
        if lacking and (vectors := await self._vectors([text for _, text in lacking])):
            pairs = tuple(zip((key for key, _ in lacking), vectors, strict=True))
            await self.system.insist("store", stored.PutVectors(vectors=pairs))

    async def _vectors(self, texts: list[str]) -> list[stored.Vector]:
        """None at all if the model fails: keywords still work, and the vectors are made up for later."""
        if self._embed is None:
            return []
        try:
            async with asyncio.timeout(EMBED_TIMEOUT):
                made = await usercode.call("the embedding model", self._embed, texts)
            rows = [array("f", row) for row in made]
            if len(rows) != len(texts) or not all(0 < math.hypot(*row) < math.inf for row in rows):
                raise Invalid("it must give one finite, non-zero vector for each text")
        except (CallboardError, TimeoutError, TypeError, OverflowError) as error:
            log.warning("Memory goes by keywords alone, because the embedding model failed: %r", error)
            return []
        return [stored.Vector(space=f"{self._model}/{len(row)}", data=row.tobytes()) for row in rows]


def _check(scope: Scope) -> None:
    if scope.user_id is None and scope.session_id is None:
        raise Invalid("say whose memories: give a user_id, a session_id or both")
    for name, value in scope:
        if value is not None:
            checked_name(value, name)
