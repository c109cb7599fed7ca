"""The way to one model. The adapter treats every kind alike."""

import logging
from collections.abc import Awaitable
from typing import Any

from callboard.spec.model import LocalModel, Model
from callboard_protocol.chat import Reply
from callboard_protocol.codec import clean, plain
from callboard_protocol.errors import ModelError
from callboard_protocol.messages.llm import Complete

from .attempt import Attempt
from .faults import Fault

log = logging.getLogger("callboard")


class Route:
    def __init__(self, model: Model) -> None:
        self.model = model

    async def prepare(self, request: Complete) -> Any:
        """What `send` needs, made before a permit is taken."""

    def size(self, request: Complete, prepared: Any) -> int:
        """Roughly how many bytes of text the model will read."""
        return 1 + len(request.instructions) + sum(len(message.content) for message in request.messages)

    def send(self, attempt: Attempt) -> Awaitable[Reply]:
        raise NotImplementedError

    def checked(self, reply: Reply) -> Reply:
        """What `send` gave, fit to be stored."""
        return reply

    def fault(self, error: BaseException) -> Fault:
        """The meaning of whatever `send` or `checked` raised."""
        raise NotImplementedError

    def revise(self, request: Complete) -> bool:
        """After a `stale` fault, change what `prepare` gives for this request, or say that nothing can be."""
        return False

    def error(self, fault: Fault, attempts: int) -> ModelError:
        return ModelError(clean(fault.text), code=fault.code)


class LocalRoute(Route):
    model: LocalModel

    def send(self, attempt: Attempt) -> Awaitable[Reply]:
        return self.model.complete(attempt.request, attempt.emit)

    def fault(self, error: BaseException) -> Fault:
        if isinstance(error, ModelError):
            return Fault(error.code, str(error), retry=error.code in ("outage", "rate_limit"))
        log.error("The model %s raised an exception", self.model.name, exc_info=error)
        return Fault(ModelError.code, f"{self.model.name} raised {type(error).__name__}")

    def checked(self, reply: Reply) -> Reply:
        if not isinstance(reply, Reply):
            raise ModelError(f"{self.model.name} returned {type(reply).__name__}, not a Reply")
        if not _is_plain(reply):
            reply = Reply.model_validate(plain(reply))
        changes: dict[str, Any] = {} if reply.model else {"model": self.model.name}
        if self.model.given_price:
            changes["usage"] = reply.usage.model_copy(update={"cost": self.model.cost_of(reply.usage)})
        return reply.model_copy(update=changes) if changes else reply


def _is_plain(reply: Reply) -> bool:
    for call in reply.calls:
        if call.opaque is not None or not (call.id + call.name + call.arguments).isascii():
            return False
    return reply.opaque is None and not reply.reasoning and not reply.refusal and reply.text.isascii()
