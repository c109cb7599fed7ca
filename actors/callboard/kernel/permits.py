"""A first come, first served semaphore that can be tried without yielding."""

import asyncio
from collections import OrderedDict


class Permits:
    def __init__(self, size: int) -> None:
        self.size = size
        self.free = size
        self.waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def try_acquire(self) -> bool:
        if self.free:
            self.free -= 1
            return True
        return False

    def enqueue(self) -> asyncio.Future[None]:
        """Join the line after `try_acquire` failed. Either use and `release` the permit, or `withdraw`."""
        turn = asyncio.get_running_loop().create_future()
        self.waiting[turn] = None
        return turn

    def withdraw(self, turn: asyncio.Future[None]) -> None:
        if turn.done() and not turn.cancelled():
            self.release()
        else:
            turn.cancel()
            self.waiting.pop(turn, None)

    def release(self) -> None:
        while self.waiting:
            turn, _ = self.waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)
                return
        self.free += 1

    async def acquire(self) -> None:
        if not self.try_acquire():
            turn = self.enqueue()
            try:
                await turn
            except asyncio.CancelledError:
                self.withdraw(turn)
                raise

    __aenter__ = acquire

    async def __aexit__(self, *_: object) -> None:
        self.release()
