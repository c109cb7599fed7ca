"""Admission to one model: its permits, its quota and the slow-down after a 429, first come first served.

Calls are spaced evenly and not let through in a minute's burst, because providers enforce a limit "a minute"
over much shorter spans. A call is charged at the moment that it gets its permit, so none can save up a turn.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from callboard.kernel import Permits
from callboard.spec.model import Model

SHARE = 0.97
"""Of the quota. The rest absorbs jitter on the way to the provider."""
CATCH_UP = 0.025
"""Seconds of unused quota that may be made up for, since timers ring late."""
RECHECK = 0.25

# After a 429, calls resume at a rate that doubles until the next one: quickly at first, then with care.
FIRST_RATE, FIRST_DOUBLING = 10.0, 0.5
LEAST_RATE, LATER_DOUBLING = 0.5, 5.0
CALLS_A_PAUSE = 4
"""The least that go out in the length of the last pause, or stray 429s would wear the rate down to nothing."""
SLOWDOWN_LASTS = 60.0


class Gate:
    def __init__(
        self, models: Sequence[Model], permits: Permits, spawn: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        self.permits = permits
        self.round = 0
        """Goes up with each slow-down, so that the 429s of calls sent together count as one."""
        self.refusals = 0
        """Rounds since a call last succeeded."""
        self.successes = 0
        self._spawn = spawn
        self._per_request = 60 / SHARE / min(model.rpm or math.inf for model in models)
        self._tpm = min(model.tpm or math.inf for model in models)
        self._per_token = 60 / SHARE / self._tpm
        self._paced = bool(self._per_request or self._per_token)
        self._tokens_per_byte = 0.0
        self._line: OrderedDict[asyncio.Future[float], int] = OrderedDict()
        self._pumping = False
        # When each limit next lets a call through.
        self._requests_at = self._tokens_at = self._slowdown_at = 0.0
        self._resumed_at = -math.inf
        self._rate = self._doubling = 0.0
        self._sent = 0

    def try_enter(self) -> bool:
        """Take a permit if nothing else stands in the way."""
        return not (self._paced or self._rate or self._line) and self.permits.try_acquire()

    async def enter(self, size: int) -> float:
        """Wait for a permit to send `size` bytes, and return the tokens charged for them."""
        turn: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._line[turn] = size
        if not self._pumping:
            self._pumping = True
            self._spawn(self._pump())
        try:
            return await turn
        except asyncio.CancelledError:
            if self._line.pop(turn, None) is None and not turn.cancelled() and turn.exception() is None:
                self.permits.release()
            raise

    def succeeded(self, size: int, charged: float, tokens: int) -> None:
        self.refusals = 0
        self.successes += 1
        if self._per_token and tokens:
            self._tokens_at += (min(tokens, self._tpm) - charged) * self._per_token
            known = self._tokens_per_byte or tokens / size
            self._tokens_per_byte = 0.8 * known + 0.2 * tokens / size

    def slow_down(self, sent_in_round: int, seconds: float) -> None:
        """Hold every call for `seconds`, and then let them through gradually."""
        now = monotonic()
        if sent_in_round == self.round:
            self.round += 1
            self.refusals += 1
            if now - self._resumed_at > SLOWDOWN_LASTS:
                self._rate, self._doubling = FIRST_RATE, FIRST_DOUBLING
            else:
                reached = self._sent / max(now - self._resumed_at, 1 / FIRST_RATE)
                self._rate, self._doubling = max(0.8 * reached, LEAST_RATE), LATER_DOUBLING
            self._rate = max(self._rate, CALLS_A_PAUSE / max(seconds, 0.001))
            self._sent = 0
        self._resumed_at = self._slowdown_at = max(self._resumed_at, now + seconds)

    def turn_away(self, error: Callable[[], Exception]) -> None:
        """Fail every call that is waiting."""
        while self._line:
            turn, _ = self._line.popitem(last=False)
            if not turn.done():
                turn.set_exception(error())

    async def _pump(self) -> None:
        while self._line:
            if (delay := self._delay()) > 0:
                await asyncio.sleep(min(delay, RECHECK))  # a refund of tokens may shorten the wait
                continue
            await self.permits.__aenter__()
            if self._line and self._delay() <= 0:
                turn, size = self._line.popitem(last=False)
                if not turn.done():
                    turn.set_result(self._charge(size))
                    continue
            self.permits.release()
        self._pumping = False

    def _delay(self) -> float:
        return max(self._requests_at, self._tokens_at, self._slowdown_at) - monotonic()

    def _charge(self, size: int) -> float:
        now = monotonic()
        earliest = now - CATCH_UP
        tokens = min(size * (self._tokens_per_byte or 1 / 3), self._tpm)
        self._requests_at = max(self._requests_at, earliest) + self._per_request
        self._tokens_at = max(self._tokens_at, earliest) + tokens * self._per_token
        if now - self._resumed_at > SLOWDOWN_LASTS:
            self._rate = 0.0
        else:
            self._sent += 1
            rate = self._rate * 2 ** ((now - self._resumed_at) / self._doubling)
            self._slowdown_at = max(self._slowdown_at, earliest) + 1 / rate
        return tokens
