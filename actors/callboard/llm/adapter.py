"""The actor: admission, retries and fallback, the same for every model."""

import asyncio
import logging
import random
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from callboard.kernel import Actor, handles
from callboard.spec.model import MAX_WAIT, LocalModel, Model
from callboard_protocol.chat import Reply
from callboard_protocol.errors import CallboardError, Closed, ModelError, NotFound
from callboard_protocol.messages.lifecycle import Drain
from callboard_protocol.messages.llm import Complete

from .attempt import Attempt, Watchdog
from .faults import Fault, outage
from .gate import Gate
from .route import LocalRoute, Route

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


class Lane:
    """What the adapter keeps for one model."""

    def __init__(self, model: Model, gate: Gate) -> None:
        self.model = model
        self.gate = gate
        self.watchdog = Watchdog(model)
        self.route: Route | None = LocalRoute(model) if isinstance(model, LocalModel) else None
        self.down = False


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
        for lane in self._lanes.values():
            lane.watchdog.stop()
        if self._transports is not None:
            await self._transports.close()

    @handles
    def drain(self, _: Drain) -> None:
        self._draining = True
        for lane in self._lanes.values():
            lane.gate.turn_away(_closed)
        for sleeper in self._sleepers:
            _wake(sleeper)

    @handles
    async def complete(self, request: Complete) -> Reply:
        models = self._models.get(request.agent)
        if not models:
            raise NotFound(f"no model is known for the agent {request.agent!r}")
        failures: tuple[ModelError, ...] = ()
        for place in range(len(models)):  # `enumerate` would hold three more objects through every call
            model, has_fallback = models[place], place + 1 < len(models)
            lane = self._lanes[model]
            try:
                # A model that was down gets one try, so that each call does not sit through its back-offs.
                reply = await self._call(lane, request, 0 if lane.down and has_fallback else model.retries)
            except ModelError as error:
                failures += (error,)
                lane.down = error.code in DOWN
                if not (lane.down and has_fallback):
                    break
                log.warning("Falling back to %s: %s", models[place + 1].name, error)
            except CallboardError:
                raise
            except Exception as error:  # one request that cannot be written must not fail everyone's calls
                log.exception("A request to %s could not be made", model.name)
                text = f"a request to {model.name} could not be made ({type(error).__name__})"
                raise ModelError(text, code="bad_request") from None
            else:
                lane.down = False
                return reply
        raise ModelError(" Before that: ".join(map(str, reversed(failures))), code=failures[-1].code)

    async def _call(self, lane: Lane, request: Complete, retries: int) -> Reply:
        if self._draining:
            raise _closed()
        route = lane.route or await self._open(lane)
        prepared = await route.prepare(request)
        attempts = spared = 0
        revised = False
        while True:
            attempts += 1
            successes = lane.gate.successes
            outcome = await self._attempt(lane, route, request, prepared, attempts)
            if not isinstance(outcome, Fault):
                return outcome
            if outcome.code == "rate_limit" and retries and lane.gate.successes > successes:
                spared = min(spared + 1, MAX_SPARED)
            if outcome.stale and not revised and route.revise(request):
                revised, retries = True, retries + 1
                prepared = await route.prepare(request)
            elif outcome.retry and attempts <= retries + spared and (outcome.wait or 0) <= MAX_WAIT:
                log.info("Retrying: %s", route.error(outcome, attempts))
                if outcome.code != "rate_limit":  # for which the gate holds everyone
                    await self._sleep(_backoff(attempts, outcome.wait))
            else:
                raise route.error(outcome, attempts)

    async def _attempt(self, lane: Lane, route: Route, request: Complete, prepared: Any, number: int) -> Reply | Fault:
        gate, size, charged = lane.gate, 0, 0.0
        if self._draining:
            raise _closed()
        if not gate.try_enter():
            size = route.size(request, prepared)
            charged = await gate.enter(size)
        sent_in_round = gate.round
        attempt = Attempt(self.system, request)
        lane.watchdog.watch(attempt)
        try:
            if self._draining:
                raise _closed()
            reply = await route.send(prepared, attempt)
        except Fault as error:
            fault = error.with_traceback(None)
        except asyncio.CancelledError:
            if attempt.expired is None or attempt.task.uncancel():
                raise
            fault = outage(attempt.expired)
        else:
            gate.succeeded(size, charged, reply.usage.input_tokens + reply.usage.output_tokens)
            return reply
        finally:
            lane.watchdog.attempts.discard(attempt)
            gate.permits.release()
        attempt.void()
        if fault.code == "rate_limit" and fault.retry:
            wait = fault.wait if (fault.wait or 0) <= MAX_WAIT else None
            gate.slow_down(sent_in_round, _backoff(gate.refusals + (sent_in_round == gate.round), wait))
            if gate.refusals > max(MAX_REFUSALS, lane.model.retries):
                gate.turn_away(partial(route.error, fault, number))
        return fault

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

    async def _open(self, lane: Lane) -> Route:
        # In a thread, because the first use imports the HTTP stack and loads certificates and prices.
        async with self._opening:
            if lane.route is None:
                lane.route = await anyio.to_thread.run_sync(self._remote_route, lane.model)
            return lane.route

    def _remote_route(self, model: Model) -> Route:
        from .http import Transports
        from .remote import RemoteRoute

        self._transports = self._transports or Transports()
        return RemoteRoute(model, self.system, self._transports)

    def _make_lanes(self) -> dict[Model, Lane]:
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
        return lanes


def _backoff(failures: int, asked: float | None) -> float:
    if asked is not None:
        return asked * random.uniform(1, 1.1)
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), MAX_BACKOFF) * random.uniform(0.5, 1)


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


def _closed() -> Closed:
    return Closed("the runtime is closing, so it starts no new model call")
