"""The runtime for code that is not async: scripts, notebooks and Django views."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from callboard_protocol.errors import Closed

from ..memory import Memories
from .run import Run
from .runtime import Runtime

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal


class _Blocking:
    """Has its target's methods. Coroutines block, async iterators iterate, and a `Run` comes back wrapped."""

    _portal: "BlockingPortal | None" = None

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        return partial(self._call, member) if inspect.ismethod(member) else self._wrap(member)

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._portal is None:
            raise Closed("the runtime is closed; use it inside `with BlockingRuntime(...)`, or call open()")
        result = self._portal.call(partial(method, *args, **kwargs))
        return self._iterate(self._portal, result) if isinstance(result, AsyncIterator) else self._wrap(result)

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, Run | Memories):
            value = _Blocking(value)
            value._portal = self._portal
        return value

    @staticmethod
    def _iterate(portal: "BlockingPortal", items: Any) -> Iterator[Any]:
        async def following() -> Any:
            return await anext(items, None)

        try:
            yield from iter(partial(portal.call, following), None)
        finally:
            with contextlib.suppress(RuntimeError):  # the runtime may have closed first
                portal.call(items.aclose)


class BlockingRuntime(_Blocking):
    """A `Runtime` on a thread of its own, with the same arguments and methods. Any thread may call it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(Runtime(*args, **kwargs))
        self._resources = contextlib.ExitStack()

    def open(self) -> Self:
        from anyio.from_thread import start_blocking_portal

        with contextlib.ExitStack() as resources:
            portal = resources.enter_context(start_blocking_portal())
            resources.enter_context(portal.wrap_async_context_manager(self._target))
            self._portal, self._resources = portal, resources.pop_all()
        return self

    def close(self) -> None:
        self._portal = None
        self._resources.close()

    __enter__ = open

    def __exit__(self, *_: object) -> None:
        self.close()
