"""One end of a pipe to another process. Both ends ask and answer in the same way.

Reading never waits for writing, so two full pipes cannot deadlock. An ask is encoded only when the pipe has
room for it; until then it is known not to have been sent, and cancelling it costs nothing.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from callboard_protocol import wire
from callboard_protocol.base import Message
from callboard_protocol.codec import plain
from callboard_protocol.errors import CallboardError, Invalid, Overloaded

from ..kernel import Ask
from .work import Work

log = logging.getLogger("callboard")

CHUNK = 32 * 1024
"""Read or written in one turn of the event loop, which bounds what a flood takes from everyone else."""
MAX_OWED = 200_000
MAX_STRAY = 1_000
LOGGED_STRAY = 3
ANSWERS = (wire.Answer, wire.Refusal)


class Call(Work):
    """An ask for the other side."""

    def __init__(self, message: Message[Any], to: str = "") -> None:
        super().__init__()
        self.message, self.to = message, to


class Link:
    def __init__(
        self,
        name: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        deliver: Callable[[wire.Request], Ask[Any] | None],
        max_line: int = wire.MAX_LINE,
    ) -> None:
        self.name, self.max_line = name, max_line
        self.greeting: asyncio.Future[wire.Hello | wire.Ready] = asyncio.get_running_loop().create_future()
        self.on_cancel: Callable[[Call], object] = lambda _: None
        self._reader, self._writer, self._deliver = reader, writer, deliver
        self._outbox: deque[Call | wire.Frame] = deque()
        self._posted = asyncio.Event()
        self._sent: dict[int, Call] = {}
        self._serving: dict[int, Ask[Any]] = {}
        self._last_id = self._owed = self._stray = 0
        self.heard = 0
        """Goes up with each answer and each ask from the other side."""

    @property
    def is_waiting(self) -> bool:
        """Whether the other side owes us an answer, and we owe it none."""
        return bool(self._sent) and not self._serving

    def post(self, item: Call | wire.Frame) -> None:
        self._outbox.append(item)
        self._posted.set()

    async def run(self) -> str:
        """Serve until the other side goes or breaks the rules, and say which."""
        writing = asyncio.create_task(self._write())
        lines = wire.Lines(self.max_line)
        try:
            while chunk := await self._reader.read(CHUNK):
                for line in lines.feed(chunk):
                    self._receive(line)
                await asyncio.sleep(0)
        except Invalid as error:
            return str(error)
        except OSError:
            pass
        finally:
            writing.cancel()
        return "exited"

    def close(self, error: CallboardError) -> list[Call]:
        """Fail the asks that were sent, stop working for the other side, and give back those never sent."""
        sent, serving, outbox = self._sent, self._serving, self._outbox
        self._sent, self._serving, self._outbox = {}, {}, deque()
        for call in sent.values():
            call.fail(error)
        for ask in serving.values():
            ask.cancel()
        return [item for item in outbox if isinstance(item, Call) and not item.done()]

    async def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader finds out too
            while True:
                await self._posted.wait()
                batch = bytearray()
                while self._outbox and len(batch) < CHUNK:
                    item = self._outbox.popleft()
                    batch += self._encode_call(item) if isinstance(item, Call) else self._encode_frame(item)
                if not self._outbox:
                    self._posted.clear()
                self._writer.write(batch)
                await self._writer.drain()
                await asyncio.sleep(0)

    def _encode_call(self, call: Call) -> bytes:
        if call.done():
            return b""
        id = self._last_id = self._last_id + 1
        try:
            line = self._line(wire.Request(id=id, to=call.to, tag=call.message.tag, body=call.message, timeout=None))
        except Overloaded as error:
            call.fail(error)
            return b""
        self._sent[id] = call
        call.stop = partial(self._cancel, id)
        return line

    def _encode_frame(self, frame: wire.Frame) -> bytes:
        self._owed -= isinstance(frame, ANSWERS)
        try:
            return self._line(frame)
        except Overloaded as error:
            if not isinstance(frame, ANSWERS):
                return b""
            # No `Overloaded` here, which would claim that the work was not done.
            return wire.encode(wire.Refusal(id=frame.id, code=error.code, message=str(error)))

    def _line(self, frame: wire.Frame) -> bytes:
        try:
            line = wire.encode(frame)
        except ValueError:  # a value that never went through the codec
            line = wire.encode(frame.model_copy(update={name: plain(value) for name, value in frame}))
        if len(line) > self.max_line:
            raise Overloaded(f"a line of {len(line)} bytes is over the limit of {self.max_line}", code="too_large")
        return line

    def _cancel(self, id: int) -> None:
        self.post(wire.Cancel(id=id))
        self.on_cancel(self._sent[id])

    def _receive(self, line: bytes) -> None:
        try:
            frame = wire.decode(line)
        except ValueError:
            self._ignore("a line that is no frame")
            return
        if isinstance(frame, wire.Request):
            self._serve(frame)
        elif isinstance(frame, ANSWERS):
            self._settle(frame)
        elif isinstance(frame, wire.Cancel):
            if frame.id in self._serving:
                self._serving[frame.id].cancel()
        elif self.greeting.done():
            self._ignore("a second greeting")
        else:
            self.greeting.set_result(frame)

    def _ignore(self, what: str) -> None:
        self._stray += 1
        if self._stray <= LOGGED_STRAY:
            log.warning("Ignoring %s from %s", what, self.name)
        if self._stray > MAX_STRAY:
            raise Invalid(f"sent more than {MAX_STRAY} stray lines without an answer")

    def _settle(self, frame: wire.Answer | wire.Refusal) -> None:
        call = self._sent.pop(frame.id, None)
        if call is None:
            self._ignore("an answer to no open ask")
            return
        self.heard += 1
        self._stray = min(self._stray, LOGGED_STRAY)
        if isinstance(frame, wire.Answer):
            call.settle(wire.read_reply, type(call.message), frame.value, self.name)
        elif frame.code == wire.CANCELLED:
            call.give_up()
        else:
            call.fail(frame.error())

    def _serve(self, request: wire.Request) -> None:
        if request.id in self._serving:
            self._ignore("an ask whose id is in use")
            return
        self.heard += 1
        self._owed += 1
        if self._owed > MAX_OWED:
            raise Invalid(f"has more than {MAX_OWED} asks open or unread")
        try:
            ask = self._deliver(request)
        except CallboardError as error:
            ask = Ask.of(None)
            ask.fail(error)
        if ask is None or ask.done():
            self._answer(request.id, ask)
            return
        if request.id is not None:
            self._serving[request.id] = ask
        ask.add_done_callback(partial(self._answer, request.id))

    def _answer(self, id: int | None, work: "asyncio.Future[Any] | None") -> None:
        if id is None:
            self._owed -= 1
            return
        if isinstance(work, Ask) and work.cancelled() and work.work is not None:
            work.work.add_done_callback(partial(self._answer, id))  # it may yet answer
            return
        self._serving.pop(id, None)
        error = None if work is None or work.cancelled() else work.exception()
        if isinstance(error, CallboardError):
            self.post(wire.Refusal.of(id, error))
        elif work is not None and (error is not None or work.cancelled()):
            self.post(wire.Refusal(id=id, code=wire.CANCELLED))
        else:
            self.post(wire.Answer(id=id, value=None if work is None else work.result()))
