"""A plug-in in a process of its own, as the runtime sees it.

The child's death is not this actor's crash: only the asks that were sent to it fail, and the rest wait for
its successor. The kernel hears of it only if an essential role's child cannot be started again.
"""

import asyncio
import contextlib
import logging
import math
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from callboard_protocol import wire
from callboard_protocol.base import Message
from callboard_protocol.codec import plain
from callboard_protocol.errors import ActorDied, CallboardError, Invalid, NotFound, Overloaded

from ..kernel import Ask, System
from ..spec.checks import require_positive, require_whole
from .link import CHUNK, Call, Link
from .standin import StandIn

log = logging.getLogger("callboard")

INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR"),
    *("PYTHONPATH", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)
FIRST_BACKOFF = 0.01
MAX_BACKOFF = 2.0
LOOKS = 8
"""How often a silence is looked at before it is over."""
UNAVAILABLE = "unavailable"


class Subprocess(StandIn):
    """A plug-in that speaks the protocol as JSON lines on its stdin and stdout.

    Args:
        command: Starts it, again whenever it dies.
        role: The role that it plays, or with `wraps` stands in front of.
        env: Its environment, beyond basics such as `PATH`. It gets no model key that is not given here.
        concurrency: Asks that it has in hand at once. The rest wait here.
        kill_after: Seconds that it gets to answer a cancelled ask, or to exit, before it is killed.
        start_timeout: Seconds that it gets to say that it is ready.
        max_line: The most bytes in one message.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        role: str,
        wraps: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        concurrency: int = 100_000,
        kill_after: float = 5,
        start_timeout: float = 30,
        max_line: int = wire.MAX_LINE,
    ) -> None:
        if isinstance(command, str) or not command:
            raise Invalid("the command of a plug-in is a list, such as ['node', 'tools.js']")
        self._command = [os.fspath(part) for part in command]
        # Arguments may hold credentials, so only files are named.
        files = [part for part in self._command[1:2] if os.path.isfile(os.path.join(cwd or "", part))]
        super().__init__(" ".join(map(os.path.basename, [self._command[0], *files])), role, wraps)
        require_whole(self.name, max_line=max_line, concurrency=concurrency)
        require_positive(self.name, kill_after=kill_after, start_timeout=start_timeout)
        self.concurrency = concurrency
        self._env, self._cwd = dict(env or {}), cwd
        self._kill_after, self._start_timeout, self._max_line = kill_after, start_timeout, max_line
        self._child: Child | None = None
        self._link: Link | None = None
        """Set while the child is ready."""
        self._held: list[Call] = []
        self._user: System

    async def start(self) -> None:
        if self._link is not None:
            self.system = self._user
            raise Invalid(f"{self.name} is in use by another open runtime; make one Subprocess for each")
        self._user = self.system
        await self._launch()
        self.spawn(self._keep_alive())
        if self.role == "llm" and any(self.models):
            longest = max(sum(model.longest_silence for model in models) for models in self.models)
            self.spawn(self._end_silences(longest + self._kill_after))

    async def stop(self) -> None:
        self._link, self._held = None, []
        if self._child is not None:
            await self._child.end(self._kill_after)

    def _send(self, message: Message[Any]) -> Call:
        call = Call(message)
        if self._link is None:
            self._held.append(call)
        else:
            self._link.post(call)
        return call

    def _deliver(self, request: wire.Request) -> Ask[Any] | None:
        message = wire.read_message(request.tag, plain(request.body))
        if request.to == wire.EVERYONE:
            self.system.broadcast(message)
            return None
        if request.to not in self.system.cells:
            raise NotFound(f"no actor is running at {request.to[:100]!r}")
        # The kernel keeps a clock for each length of deadline.
        timeout = request.timeout and math.ceil(min(request.timeout, 86_400))
        return self.system.ask(request.to, message, timeout)

    async def _launch(self) -> None:
        try:
            _, child = await asyncio.get_running_loop().subprocess_exec(
                Child,
                *self._command,
                stderr=None,
                env={name: os.environ[name] for name in INHERITED if name in os.environ} | self._env,
                cwd=self._cwd,
                start_new_session=True,  # so that Ctrl-C reaches only the runtime, which then drains
            )
        except OSError as error:
            raise Invalid(f"{self.name} cannot be started: {error.strerror}") from None
        assert child.stdout is not None and child.stdin is not None
        link = Link(self.name, child.stdout, child.stdin, self._deliver, self._max_line)
        child.serve(link, self._kill_after)
        self._child = child
        try:
            await self._shake_hands(child)
        except BaseException:
            await child.end(0)
            raise
        self._link = link
        held, self._held = self._held, []
        for call in held:
            link.post(call)

    async def _shake_hands(self, child: "Child") -> None:
        link = child.link
        link.post(
            wire.Hello(version=wire.VERSION, role=self.role, peers=self.peers, inner=self.inner, max_line=link.max_line)
        )
        either: list[asyncio.Future[Any]] = [link.greeting, child.serving]
        await asyncio.wait(either, timeout=self._start_timeout, return_when=asyncio.FIRST_COMPLETED)
        if not link.greeting.done():
            why = child.serving.result() if child.serving.done() else f"took over {self._start_timeout:g} s"
            raise Invalid(f"{self.name} {why} before it was ready")
        ready = link.greeting.result()
        if not isinstance(ready, wire.Ready):
            raise Invalid(f"{self.name} must answer hello with ready")
        if ready.version != wire.VERSION:
            raise Invalid(f"{self.name} speaks version {ready.version} of the protocol, not {wire.VERSION}")
        if unknown := [tag for tag in ready.handles if tag not in wire.kinds()]:
            raise Invalid(f"{self.name} handles {unknown[0][:100]!r}, which is no message of the protocol")
        self.adopt({wire.kinds()[tag]: self._send for tag in ready.handles})

    async def _keep_alive(self) -> None:
        loop, delay = asyncio.get_running_loop(), 0.0
        while True:
            began = loop.time()
            if self._link is not None:
                await self._outlive_child()
            delay = 0 if loop.time() - began > MAX_BACKOFF else min(max(2 * delay, FIRST_BACKOFF), MAX_BACKOFF)
            await asyncio.sleep(delay)
            try:
                await self._launch()
            except CallboardError as error:
                if self.essential:
                    raise
                log.error("%s", error)
                held, self._held = self._held, []
                for call in held:
                    call.fail(Overloaded(str(error), code=UNAVAILABLE))

    async def _end_silences(self, patience: float) -> None:
        """A model call has no deadline of its own, since it may be in line behind any number of others."""
        last, looks = None, 0
        while True:
            await asyncio.sleep(patience / LOOKS)
            link = self._link
            state = (link, link.heard) if link is not None and link.is_waiting else None
            last, looks = state, looks + 1 if state is not None and state == last else 0
            if looks == LOOKS and self._child is not None:
                self._child.kill_for(f"{patience:g} s of silence with model calls in hand")

    async def _outlive_child(self) -> None:
        child = self._child
        assert child is not None
        why = await asyncio.shield(child.serving)
        death = ActorDied(f"{self.name} {child.killed_for or why}")
        log.error("Restarting after %s", death)
        self._link = None
        self._held += child.link.close(death)
        await child.end(0)


class Child(asyncio.subprocess.SubprocessStreamProtocol):
    """One life of the process."""

    def __init__(self) -> None:
        super().__init__(CHUNK, asyncio.get_running_loop())
        self.killed_for: str | None = None
        self._exited = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._process: asyncio.SubprocessTransport = transport

    def process_exited(self) -> None:
        self._kill()  # what it started may hold the pipe open, and hide its death
        self._exited.set()
        super().process_exited()

    def serve(self, link: Link, kill_after: float) -> None:
        self.link = link
        self.serving = asyncio.create_task(link.run())
        link.on_cancel = lambda call: asyncio.get_running_loop().call_later(kill_after, self._insist, call)

    async def end(self, patience: float) -> None:
        """Close its stdin, which tells it to exit, and see that it does."""
        assert self.stdin is not None
        self.link.close(ActorDied(f"{self.link.name} has stopped"))
        try:
            if patience:
                self.stdin.close()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._exited.wait(), patience)
        finally:
            self.serving.cancel()
            self._kill()
        await self._exited.wait()
        self._process.close()

    def kill_for(self, reason: str) -> None:
        self.killed_for = f"was killed for {reason}"
        self._kill()

    def _insist(self, call: Call) -> None:
        if not call.done():
            self.kill_for(f"not answering a cancelled {call.message.tag}")

    def _kill(self) -> None:
        """With whatever it has started."""
        if not self._exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), signal.SIGKILL)
