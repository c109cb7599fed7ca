"""The object that a program embeds."""

import asyncio
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from importlib import import_module
from typing import Any, Self, Unpack, overload

from typing_extensions import TypeVar

from callboard_protocol.chat import ChatMessage
from callboard_protocol.errors import Closed, Invalid, NotFound
from callboard_protocol.ids import new_id
from callboard_protocol.messages.budgets import Budget, ReadBudget, SetBudget
from callboard_protocol.messages.memory import Forget, Scope
from callboard_protocol.messages.store import Erase, ListRuns, ReadBlob, ReadHead, RunRow
from callboard_protocol.transitions import RunStatus

from ..kernel import Actor
from ..memory import Memories
from ..spec.agent import Agent, gather
from ..spec.checks import require_caps, require_whole
from ..supervisor import Supervisor
from . import history, starting
from .cast import cast
from .engine import CLOSED, Engine
from .ids import Id, checked_id, optional_id
from .mapping import Mapped, map_runs
from .result import Result
from .run import Run
from .starting import StartOptions

T = TypeVar("T")

MAX_PAGE = 10_000
ERASE_TIMEOUT = 3_600.0


class Runtime:
    """Runs agents, stores every step, and picks up the runs of any runtime that has died. Use `async with`.

    Args:
        agents: Those it can start and resume. Their sub-agents and handoffs come with them.
        store: A SQLite file's path, or ":memory:".
        max_runs: Runs driven at once. A child run uses its root's place.
        max_queued: Runs that may wait for a place. Past that, `start` raises `Overloaded`.
        deps: A factory for `ToolContext.deps`, called whenever this process takes a run, with the `RunContext`
            if it has a parameter. It may be async, a generator or give a context manager.
        actors: Plug-ins.
        worker: If false, it drives no run, and leaves them to other runtimes on the same store.
        grace: Seconds that calls under way get to finish when it closes.
        embeddings: How memories are turned into vectors, to recall them by meaning as well as by keyword.
        temporal: A Temporal server's address, to have it hand runs to workers.
    """

    def __init__(
        self,
        agents: Iterable[Agent[Any]] | Agent[Any] = (),
        *,
        store: str | os.PathLike[str],
        max_runs: int = 1000,
        max_queued: int = 10_000,
        deps: Callable[..., Any] | None = None,
        actors: Sequence[Actor] | None = None,
        worker: bool = True,
        grace: float = 20,
        embeddings: Any = None,
        temporal: Any = None,
    ) -> None:
        require_whole("a runtime", max_runs=max_runs)
        require_whole("a runtime", least=0, max_queued=max_queued)
        if not grace >= 0:
            raise Invalid("grace of a runtime cannot be below 0")
        if deps is not None and not callable(deps):
            raise Invalid("deps must be a factory, such as a function that yields the one object that runs share")
        given = [agents] if isinstance(agents, Agent) else list(agents)
        self.agents = gather(given)
        self.entry_points = frozenset(agent.name for agent in given)
        """The agents that were passed in, without those that they only call or hand off to."""
        self._recast = partial(cast, self.agents, store, deps, embeddings, actors or (), worker)
        self._cast = self._recast()
        # A fleet is built on the runtime, so it is loaded by name and only when asked for.
        supervisor = Supervisor if temporal is None else import_module("callboard.cluster").supervisor_for(temporal)
        self._supervisor = partial(supervisor, self.agents, max_runs, max_queued, worker)
        self._grace = grace
        self._engine: Engine | None = None

    async def __aenter__(self) -> Self:
        if self._engine is not None and self._engine.accepting:
            raise Invalid("this runtime is already open")
        engine = Engine(self.agents, self._supervisor(), self._grace)
        await engine.open(self._cast if self._engine is None else self._recast())
        self._engine = engine
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._engine is not None:
            await self._engine.close()
            if self._engine.failure is not None and kind is None:
                raise self._engine.failure

    @property
    def engine(self) -> Engine:
        """The open runtime's actors, for what is built on the message protocol."""
        if self._engine is None or not self._engine.accepting:
            raise (self._engine and self._engine.failure) or Closed(CLOSED)
        return self._engine

    @property
    def memory(self) -> Memories:
        return Memories(self.engine.ask)

    @overload
    async def start(self, agent: Agent[T], input: Any, **options: Unpack[StartOptions]) -> Run[T]: ...
    @overload
    async def start(self, agent: str, input: Any, **options: Unpack[StartOptions]) -> Run[Any]: ...
    async def start(self, agent: Agent[Any] | str, input: Any, **options: Unpack[StartOptions]) -> Run[Any]:
        """Store a run and give its handle. From then on it finishes whatever happens to this process.

        Args:
            input: Text, any JSON-like value, or a list of text and `File`s.
            run_id: Makes the start repeatable: a known id gives that run, or `Conflict` if it differs.
            session_id: Runs of one session share history and go one at a time.
            user_id: Whose session it is.
            context: JSON for tools, hooks and instructions. The model does not see it.
            stream: Ask the provider for a stream, and pass its tokens to `run.events()`.
            on_busy: With an unfinished run in the session: "queue", "cancel" it, or "reject" this one. By
                default this one queues, unless that one is paused.
            on_unknown: "fail" instead of waiting for approval after an unknown outcome.
            timeout: Seconds from now after which the run fails, time spent paused included.
            max_tokens: With `max_cost`, overrides the agent's.
            budget: The name of a shared budget to spend from.
            rehearsal: Hold every call to a tool with side effects for approval.
        """
        return await starting.start(self.engine, self._agent(agent), input, options)

    @overload
    async def run(self, agent: Agent[T], input: Any, **options: Unpack[StartOptions]) -> Result[T]: ...
    @overload
    async def run(self, agent: str, input: Any, **options: Unpack[StartOptions]) -> Result[Any]: ...
    async def run(self, agent: Agent[Any] | str, input: Any, **options: Unpack[StartOptions]) -> Result[Any]:
        """`start`, then wait for the result. Cancelling this only stops the wait."""
        run = await starting.start(self.engine, self._agent(agent), input, options)
        if (job := run._job) is not None:  # `result` would do this too, but hold one more frame meanwhile
            await job.wait()
            if job.outcome:
                return run._result(job.outcome)
        return await run.result()

    async def get(self, run_id: Id) -> Run[Any]:
        """Raises `NotFound`."""
        try:
            run_id = checked_id(run_id, "run_id")
        except Invalid as error:
            raise NotFound(f"there is no such run: {error}") from None
        await self.engine.store(ReadHead(run_id=run_id))
        return Run(self.engine, run_id)

    def map(
        self,
        agent: Agent[T] | str,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        batch_id: str | None = None,
        concurrency: int = 100,
        **options: Unpack[StartOptions],
    ) -> AsyncIterator[Mapped[T]]:
        """Run the agent on each input, reading them only as fast as results are taken, in order of completion.

        Called again with the same `batch_id` and inputs, it redoes nothing.
        """
        require_whole("map", concurrency=concurrency)
        chosen = self._agent(agent)
        options.setdefault("on_unknown", "fail")

        async def run(run_id: str, value: Any) -> Result[T]:
            return await self.run(chosen, value, **options | {"run_id": run_id})

        return map_runs(run, chosen.name, batch_id or new_id("map"), inputs, concurrency)

    async def runs(
        self,
        *,
        agent: Agent[Any] | str | None = None,
        status: RunStatus | str | None = None,
        session_id: Id | None = None,
        user_id: Id | None = None,
        parent_id: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> list[RunRow]:
        """Runs, newest first. For the next page, pass the last one's id as `before`."""
        if limit not in range(1, MAX_PAGE + 1):
            raise Invalid(f"limit must be a whole number from 1 to {MAX_PAGE}, not {limit!r}")
        if status is not None and status not in list(RunStatus):
            raise Invalid(f"status must be one of {', '.join(RunStatus)}, not {status!r}")
        query = ListRuns(
            agent=agent.name if isinstance(agent, Agent) else optional_id(agent, "agent"),
            status=None if status is None else RunStatus(status),
            session_id=optional_id(session_id, "session_id"),
            user_id=optional_id(user_id, "user_id"),
            parent_id=optional_id(parent_id, "parent_id"),
            since=since.timestamp() if isinstance(since, datetime) else since,
            until=until.timestamp() if isinstance(until, datetime) else until,
            before=optional_id(before, "before"),
            limit=limit,
        )
        return list(await self.engine.store(query))

    async def messages(self, session_id: Id) -> list[ChatMessage]:
        """A session's conversation as it was said, before any compaction."""
        return await history.read(self.engine, checked_id(session_id, "session_id"))

    async def import_messages(
        self,
        session_id: Id,
        messages: Iterable[ChatMessage | Mapping[str, Any]],
        *,
        user_id: Id | None = None,
    ) -> None:
        """Add existing chat history, in Chat Completions form, to a session. System messages are left out."""
        await history.bring_in(
            self.engine, checked_id(session_id, "session_id"), optional_id(user_id, "user_id"), messages
        )

    async def file(self, session_id: Id, hash: str) -> bytes:
        """The content of a file that an event or a message of the session refers to."""
        wanted = ReadBlob(session_id=checked_id(session_id, "session_id"), hash=checked_id(hash, "hash"))
        return (await self.engine.store(wanted)).data

    async def erase(self, *, user_id: Id | None = None, session_id: Id | None = None) -> int:
        """Cancel and delete everything of one user or one session. Returns the number of runs deleted."""
        if (user_id is None) == (session_id is None):
            raise Invalid("erase takes either user_id or session_id")
        for status in ("queued", "running"):
            rows = await self.runs(status=status, user_id=user_id, session_id=session_id, limit=MAX_PAGE)
            await asyncio.gather(*(Run(self.engine, row.id).cancel() for row in rows), return_exceptions=True)
        user, session = optional_id(user_id, "user_id"), optional_id(session_id, "session_id")
        await self.engine.ask("memory", Forget(scope=Scope(user_id=user, session_id=session)), ERASE_TIMEOUT)
        return await self.engine.ask("store", Erase(user_id=user, session_id=session), ERASE_TIMEOUT)

    async def prune(self, older_than: timedelta | float) -> int:
        """Delete the sessions that ended longer ago than this and have no unknown outcome left."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not seconds >= 0:
            raise Invalid("older_than cannot be below 0")
        return await self.engine.ask("store", Erase(idle_since=time.time() - seconds), ERASE_TIMEOUT)

    async def set_budget(self, name: str, *, max_tokens: int | None = None, max_cost: float | None = None) -> None:
        """Create a shared budget, or replace its limits. Runs that paused on it go on by themselves."""
        require_caps("a budget", max_tokens, max_cost)
        await self.engine.store(SetBudget(name=checked_id(name, "budget"), max_tokens=max_tokens, max_cost=max_cost))

    async def budget(self, name: str) -> Budget:
        return await self.engine.store(ReadBudget(name=checked_id(name, "budget")))

    def _agent(self, agent: Agent[Any] | str) -> Agent[Any]:
        name = agent if isinstance(agent, str) else agent.name
        if name not in self.agents:
            known = ", ".join(self.agents) or "none"
            raise NotFound(f"this runtime has no agent {name!r}; pass it to Runtime([...]) (it has: {known})")
        if not isinstance(agent, str) and agent is not self.agents[name]:
            raise Invalid(f"this runtime was given a different agent named {name!r}")
        return self.agents[name]
