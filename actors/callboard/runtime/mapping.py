"""Running one agent over many inputs, a bounded number at a time."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from callboard_protocol.chat import Usage
from callboard_protocol.errors import Blocked, Conflict, Invalid, Overloaded
from callboard_protocol.transitions import RunStatus
from callboard_protocol.views import Outcome

from .result import Result

T = TypeVar("T", default=Any)

OVERLOAD_WAIT = 0.1


class Mapped(NamedTuple, Generic[T]):
    position: int
    input: Any
    result: Result[T]


async def map_runs(
    run: Callable[[str, Any], Awaitable[Result[T]]],
    agent: str,
    batch_id: str,
    inputs: Iterable[Any] | AsyncIterable[Any],
    concurrency: int,
) -> AsyncIterator[Mapped[T]]:
    async def one(position: int, value: Any) -> Mapped[T]:
        run_id = f"{batch_id}:{position}"
        while True:
            try:
                return Mapped(position, value, await run(run_id, value))
            except Overloaded:
                await asyncio.sleep(OVERLOAD_WAIT)
            except (Blocked, Conflict, Invalid) as error:  # this item's own fault, so the rest go on
                names = {"run_id": run_id, "session_id": "", "agent": agent, "started_with": agent}
                failed = {"status": RunStatus.FAILED, "error": error.failure, "usage": Usage()}
                return Mapped(position, value, Result(Outcome.model_validate(names | failed), None))

    running: set[asyncio.Task[Mapped[T]]] = set()
    finished: asyncio.Queue[asyncio.Task[Mapped[T]]] = asyncio.Queue()

    async def next_finished() -> Mapped[T]:
        running.remove(task := await finished.get())
        return task.result()

    try:
        position = 0
        async for value in inputs if isinstance(inputs, AsyncIterable) else _each(inputs):
            running.add(task := asyncio.create_task(one(position, value)))
            task.add_done_callback(finished.put_nowait)
            position += 1
            while len(running) >= concurrency or not finished.empty():
                yield await next_finished()
        while running:
            yield await next_finished()
    finally:
        for task in running:  # only the waiting stops; the runs go on
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _each(values: Iterable[Any]) -> AsyncIterator[Any]:
    for value in values:
        yield value
