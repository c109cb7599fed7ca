"""What the adapter keeps for one model, and how each attempt at it begins and ends."""

import asyncio

from callboard.spec.model import LocalModel, Model
from callboard_protocol.chat import Reply

from .attempt import Attempt, Watchdog
from .faults import Fault, outage
from .gate import Gate
from .route import LocalRoute, Route


class Lane:
    route: Route
    """A remote model has one once it is `opened`."""

    def __init__(self, model: Model, gate: Gate) -> None:
        self.model = model
        self.gate = gate
        self.watchdog = Watchdog(model)
        self.down = False
        self.opened = isinstance(model, LocalModel)
        if self.opened:
            self.route = LocalRoute(model)

    def succeeded(self, attempt: Attempt, answer: Reply) -> Reply:
        reply = self.route.checked(answer)
        self.gate.succeeded(attempt.size, attempt.charged, reply.usage.input_tokens + reply.usage.output_tokens)
        self.down = False
        return reply

    def failed(self, attempt: Attempt, error: BaseException) -> Fault:
        """Raises a cancellation again, unless it was the watchdog's."""
        if not isinstance(error, asyncio.CancelledError):
            fault = self.route.fault(error).with_traceback(None)
        elif attempt.expired is None or attempt.task.uncancel():
            raise error
        else:
            fault = outage(attempt.expired)
        attempt.void()
        return fault

    def leave(self, attempt: Attempt) -> None:
        self.watchdog.attempts.pop(attempt, None)
        self.gate.permits.release()
