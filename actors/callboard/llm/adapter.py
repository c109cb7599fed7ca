"""The actor: admission, retries and fallback, the same for every model."""

import asyncio
import logging
import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio.to_thread

from callboard.kernel import Actor, handles
from callboard.spec.model import MAX_WAIT, Model
from callboard_protocol.chat import Reply
from callboard_protocol.errors import CallboardError, Closed, ModelError, NotFound
from callboard_protocol.messages.lifecycle import Drain
from callboard_protocol.messages.llm import Complete

from .attempt import Attempt
from .faults import Fault
from .gate import Gate
from .lane import Lane
from .route import Route

if TYPE_CHECKING:
    from .http import Transports

log = logging.getLogger("callboard")

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 30.0
MAX_REFUSALS = 5
"""Rounds of 429s without one success, after which the calls in line share that failure."""
MAX_SPARED = 8
"""429s that cost a call none of its retries, because other calls were getting through meanwhile."""
DOWN = ("outage", "rate_limit", "out_of_money")
"""The failures that pass a call to the next model. The others would only hide a mistake."""


class Tries(NamedTuple):
    """How far one call has got."""

    failures: tuple[ModelError, ...] = ()
    """One for each model that it has given up on. The rest is about the next model."""
    was_down: bool = False
    """Whether it was down when the call came to it."""
    attempts: int = 0
    spared: int = 0
    revised: bool = False
    prepared: Any = None
    """The request as it was last written, while that still stands."""


UNTRIED = Tries()


class LLMAdapter(Actor):
    """Calls each agent's model, or the first of its fallbacks that is up."""

    role = "llm"

    def __init__(self, models: Mapping[str, tuple[Model, ...]]) -> None:
        self._models = models
        self._draining = False

    async def start(self) -> None:
        self._lanes = self._make_lanes()
        self._sleepers: set[asyncio.Future[None]] = set()
        self._transports: Transports | None = None
        self._opening = asyncio.Lock()

    async def stop(self) -> None:
        for lane in chain.from_iterable(self._lanes.values()):
            lane.watchdog.stop()
        if self._transports is not None:
            await self._transports.close()

    @handles
    def drain(self, _: Drain) -> None:
        self._draining = True
        for lane in chain.from_iterable(self._lanes.values()):
            lane.gate.turn_away(_closed)
        for sleeper in self._sleepers:
            _wake(sleeper)

    @handles
    async def complete(self, request: Complete) -> Reply:
        """Retries and fallbacks share this one loop, since every frame around `send` is held through the wait."""
        lanes, tries = self._lanes.get(request.agent), UNTRIED
        if not lanes:
            raise NotFound(f"no model is known for the agent {request.agent!r}")
        while True:
            lane = lanes[len(tries.failures)]
            if lane.down and not tries.attempts:
                tries = tries._replace(was_down=True)
            try:
                attempt = await self._admit(lane, request, tries.prepared)
                try:
                    return lane.succeeded(attempt, await lane.route.send(attempt))
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    fault = lane.failed(attempt, error)
                finally:
                    lane.leave(attempt)
                tries = await self._recover(lanes, tries, attempt, fault)
            except ModelError as error:
                tries = _fall_back(lanes, tries, error)
            except CallboardError:
                raise
            except Exception as error:  # one request that cannot be written must not fail everyone's calls
                log.exception("A request to %s could not be made", lane.model.name)
                text = f"a request to {lane.model.name} could not be made ({type(error).__name__})"
                raise ModelError(text, code="bad_request") from None

    async def _admit(self, lane: Lane, request: Complete, prepared: Any) -> Attempt:
        """Write the request unless it is `prepared`, and wait for a permit to send it."""
        if self._draining:
            raise _closed()
        if not lane.opened:
            await self._open(lane)
        prepared = prepared or await lane.route.prepare(request)
        gate = lane.gate
        attempt = Attempt(self.system, request, prepared, gate.successes)
        if self._draining:
            raise _closed()
        if not gate.try_enter():
            attempt.size = lane.route.size(request, prepared)
            attempt.charged = await gate.enter(attempt.size)
            if self._draining:
                gate.permits.release()
                raise _closed()
        attempt.round = gate.round
        lane.watchdog.watch(attempt)
        return attempt

    async def _recover(self, lanes: Sequence[Lane], tries: Tries, attempt: Attempt, fault: Fault) -> Tries:
        """Get ready for another attempt at the same model, or raise its `ModelError`."""
        lane, attempts, spared = lanes[len(tries.failures)], tries.attempts + 1, tries.spared
        gate, route = lane.gate, lane.route
        # A model that was down gets one try, so that each call does not sit through its back-offs.
        retries = 0 if tries.was_down and len(tries.failures) + 1 < len(lanes) else lane.model.retries
        if fault.code == "rate_limit" and fault.retry:
            wait = fault.wait if (fault.wait or 0) <= MAX_WAIT else None
            gate.slow_down(attempt.round, _backoff(gate.refusals + (attempt.round == gate.round), wait))
            if gate.refusals > max(MAX_REFUSALS, lane.model.retries):
                gate.turn_away(partial(route.error, fault, attempts))
        if fault.code == "rate_limit" and retries and gate.successes > attempt.successes:
            spared = min(spared + 1, MAX_SPARED)
        if fault.stale and not tries.revised and route.revise(attempt.request):
            return tries._replace(attempts=attempts, spared=spared, revised=True, prepared=None)
        if not fault.retry or attempts > retries + spared + tries.revised or (fault.wait or 0) > MAX_WAIT:
            raise route.error(fault, attempts)
        log.info("Retrying: %s", route.error(fault, attempts))
        if fault.code != "rate_limit":  # for which the gate holds everyone
            await self._sleep(_backoff(attempts, fault.wait))
        return tries._replace(attempts=attempts, spared=spared, prepared=attempt.prepared)

    async def _sleep(self, seconds: float) -> None:
        """Ends early on `Drain`."""
        if self._draining:
            return
        loop = asyncio.get_running_loop()
        sleeper: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _wake, sleeper)
        self._sleepers.add(sleeper)
        try:
            await sleeper
        finally:
            timer.cancel()
            self._sleepers.remove(sleeper)

    async def _open(self, lane: Lane) -> None:
        # In a thread, because the first use imports the HTTP stack and loads certificates and prices.
        async with self._opening:
            if not lane.opened:
                lane.route = await anyio.to_thread.run_sync(self._remote_route, lane.model)
                lane.opened = True

    def _remote_route(self, model: Model) -> Route:
        from .http import Transports
        from .remote import RemoteRoute

        self._transports = self._transports or Transports()
        return RemoteRoute(model, self.system, self._transports)

    def _make_lanes(self) -> dict[str, tuple[Lane, ...]]:
        """Models with one name and address share a gate, which keeps the strictest of their limits."""
        groups: dict[tuple[str, str | None], list[Model]] = {}
        for models in self._models.values():
            for model in models:
                groups.setdefault((model.name, model.base_url), []).append(model)
        lanes = {}
        pools: list[str] = []
        for (name, _), group in groups.items():
            pool = f"model:{name}#{pools.count(name) + 1}" if name in pools else f"model:{name}"
            pools.append(name)
            permits = self.system.permits(pool, min(model.max_concurrency for model in group))
            gate = Gate(group, permits, self.spawn)
            lanes.update({model: Lane(model, gate) for model in group})
        return {agent: tuple(lanes[model] for model in models) for agent, models in self._models.items()}


def _fall_back(lanes: Sequence[Lane], tries: Tries, error: ModelError) -> Tries:
    """Go on to the next model, or raise."""
    lane, failures = lanes[len(tries.failures)], (*tries.failures, error)
    lane.down = error.code in DOWN
    if not lane.down or len(failures) == len(lanes):
        raise ModelError(" Before that: ".join(map(str, reversed(failures))), code=error.code) from None
    log.warning("Falling back to %s: %s", lanes[len(failures)].model.name, error)
    return Tries(failures)


def _backoff(failures: int, asked: float | None) -> float:
    if asked is not None:
        return asked * random.uniform(1, 1.1)
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), MAX_BACKOFF) * random.uniform(0.5, 1)


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


def _closed() -> Closed:
    return Closed("the runtime is closing, so it starts no new model call")
