"""A model behind HTTP: the one exchange that every protocol shares."""

import asyncio
import codecs
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic
from typing import Any

import httpx

from callboard.kernel import System
from callboard.spec.model import Model
from callboard_protocol.chat import Reply, Usage
from callboard_protocol.codec import clean
from callboard_protocol.errors import ModelError, NotFound
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.store import ReadBlob

from ..spec.secrets import MARK
from .attempt import Attempt
from .dialects import DIALECTS
from .dialects.reader import Reader, decode
from .dialects.writer import Prepared, Writer
from .endpoint import Endpoint
from .faults import ADVICE, MAX_ERROR_TEXT, Fault, outage, refused
from .http import Transports, connect
from .route import Route
from .sse import EventSplitter

MAX_BODY = 64 * 2**20
MAX_STREAM = 256 * 2**20
"""Larger, because every token comes wrapped in an event."""
MAX_FILES = 64 * 2**20
"""In one request. Past that, the oldest files are replaced by a note."""
MAX_SHOWN = 600
BURST = 256
"""Events read at a stretch. Buffered data never makes us wait, so readers and other runs need a turn."""
WINDOW_UNIT = 512
"""Windows come in multiples of this."""
LINGER = 0.25
"""How long to wait for a finished stream to close, which lets its connection be used again."""


class RemoteRoute(Route):
    def __init__(self, model: Model, system: System, transports: Transports) -> None:
        super().__init__(model)
        self._system = system
        self._endpoint = endpoint = Endpoint(model)
        self._secrets = [value.encode() for value in endpoint.secrets.in_replies]
        self._dialects: dict[Writer, tuple[type[Reader], list[httpx.URL]]] = {}
        try:
            self._writer = self._typed_writer = self._speak(endpoint.provider.protocol)
            self._http = connect(model, endpoint, self._writer.headers, transports)
        except (httpx.InvalidURL, ValueError, OSError) as error:
            advice = "check base_url, the proxy variables and SSL_CERT_FILE"
            text = f"{model.name} cannot be reached ({type(error).__name__}): {advice}"
            raise ModelError(text, code="bad_request") from None
        model.price_for(0)  # load the list now, off the event loop

    async def prepare(self, request: Complete) -> Prepared:
        writer = self._writer_of(request)
        prepared = writer.write(request, None)
        if prepared is None:
            prepared = writer.write(request, await self._read_files(request))
            assert prepared is not None
        return prepared

    def size(self, request: Complete, prepared: Prepared) -> int:
        return prepared.size

    def revise(self, request: Complete) -> bool:
        return self._writer_of(request) is not self._writer or self._writer.forget(request.messages)

    def error(self, fault: Fault, attempts: int) -> ModelError:
        # Redacted before it is cut, so that no cut leaves half a key.
        text = self._endpoint.secrets.redact(clean(fault.text[: 2 * MAX_ERROR_TEXT]))
        text = "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_SHOWN].rstrip(".")
        tries = f" ({attempts} attempts)" if attempts > 1 else ""
        advice = self._endpoint.key_advice if fault.code == "bad_key" else ADVICE.get(fault.code, "")
        message = f"{self.model.name} at {self._endpoint.origin}: {text}{tries}. {advice}"
        return ModelError(message.rstrip(), code=fault.code)

    def fault(self, error: BaseException) -> Fault:
        return error if isinstance(error, Fault) else _broken(error)

    async def send(self, attempt: Attempt) -> Reply:
        prepared: Prepared = attempt.prepared
        reader_class, urls = self._dialects[prepared.writer]
        response = await self._http.post(urls[attempt.request.stream], prepared.body)
        try:
            attempt.heard = monotonic()
            chunks = aiter(self._http.chunks(response))
            if response.status_code != 200:
                raise refused(response.status_code, response.headers, await _error_body(chunks))
            if prepared.head.typed:
                self._check_enforced(prepared, response)
            reader = reader_class(prepared.writer, prepared.head, attempt.emit)
            await self._read(chunks, reader, attempt)
        finally:
            await self._http.close(response)
        reply = reader.reply()
        if reply.finish == "length" and len(attempt.request.messages) > 1:
            _check_room(reply.usage, prepared.head.limit)
        return reply

    def _speak(self, protocol: str) -> Writer:
        writer_class, reader_class = DIALECTS[protocol]
        writer = writer_class(self.model, self._endpoint)
        urls = [httpx.URL(self._endpoint.url(writer.path(stream))) for stream in (False, True)]
        self._dialects[writer] = reader_class, urls
        return writer

    def _writer_of(self, request: Complete) -> Writer:
        return self._writer if request.output_schema is None or request.tools else self._typed_writer

    def _check_enforced(self, prepared: Prepared, response: httpx.Response) -> None:
        """llama.cpp's Messages endpoint drops a schema without a word, so typed calls move to its other one."""
        if (
            self._endpoint.provider.protocol == "anthropic"
            and prepared.writer is self._writer
            and not prepared.head.tools
            and response.headers.get("server") == "llama.cpp"
        ):
            if self._typed_writer is self._writer:
                self._typed_writer = self._speak("chat")
            raise Fault("bad_request", "this endpoint ignores the output's schema", stale=True)

    async def _read(self, chunks: AsyncIterator[bytes], reader: Reader, attempt: Attempt) -> None:
        """Servers mislabel bodies and ignore `stream`, so the first byte tells JSON from events."""
        pieces: list[bytes] = []
        size = 0
        async for chunk in chunks:
            attempt.heard = monotonic()
            size += len(chunk)
            if size > MAX_BODY:
                raise Fault("outage", f"the response is larger than {MAX_BODY >> 20} MiB")
            if not pieces:
                chunk = chunk.lstrip(codecs.BOM_UTF8 + b" \t\r\n")
                if not chunk:
                    continue
                if chunk[0] not in b"{[":
                    await self._read_events(chunk, chunks, reader, attempt)
                    if reader.finish is None:
                        raise outage("the response ended before the reply was finished")
                    return
            pieces.append(chunk)
        if not pieces:
            raise outage("the response was empty")
        reader.whole(self._decode(b"".join(pieces)))

    async def _read_events(self, chunk: bytes, chunks: AsyncIterator[bytes], reader: Reader, attempt: Attempt) -> None:
        splitter = EventSplitter()
        size = count = 0
        is_open = True
        while True:
            size += len(chunk)
            if size > MAX_STREAM:
                raise Fault("outage", f"the stream is longer than {MAX_STREAM >> 20} MiB")
            for data in splitter.feed(chunk):
                if data == b"[DONE]" or (data and reader.event(self._decode(data))):
                    return await _linger(chunks)
                count += 1
                if count % BURST == 0:
                    await asyncio.sleep(0)
            if not is_open:
                return None
            try:
                chunk = await anext(chunks)
            except StopAsyncIteration:
                chunk, is_open = b"\n\n", False  # the last event may lack its blank line
            attempt.heard = monotonic()

    def _decode(self, data: bytes) -> Any:
        for secret in self._secrets:
            data = data.replace(secret, MARK.encode())
        return decode(data)

    async def _read_files(self, request: Complete) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        room = MAX_FILES
        for message in reversed(request.messages):
            for ref in message.files:
                if ref.size <= room and self._writer.takes(ref):
                    room -= ref.size
                    if ref.hash not in files:
                        with suppress(NotFound):  # the model is told that it is missing
                            ask = ReadBlob(session_id=request.session_id, hash=ref.hash)
                            files[ref.hash] = (await self._system.ask("store", ask)).data
        return files


def _check_room(usage: Usage, limit: int | None) -> None:
    """Local servers take a request that nearly fills their window, and cut the reply as if at its own limit."""
    total = usage.input_tokens + usage.output_tokens
    if total % WINDOW_UNIT == 0 and 0 < usage.output_tokens < min(usage.input_tokens, limit or total):
        raise Fault("context_overflow", f"the request left too little of a {total}-token window for the reply")


async def _linger(chunks: AsyncIterator[bytes]) -> None:
    with suppress(Exception):
        async with asyncio.timeout(LINGER):
            async for _ in chunks:
                pass


async def _error_body(chunks: AsyncIterator[bytes]) -> Any:
    body = b""
    with suppress(httpx.HTTPError):  # the status says enough
        async for chunk in chunks:
            body += chunk
            if len(body) > 4 * MAX_ERROR_TEXT:
                break
    try:
        return decode(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def _broken(error: BaseException) -> Fault:
    """A lost connection, or a body of any wrong shape."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Fault("outage", f"its certificate is not trusted; set SSL_CERT_FILE if it should be ({error})")
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.HTTPError | OSError):
        return outage(f"the connection failed: {str(error) or type(error).__name__}")
    # The text of a parser's error may quote part of the body, and so part of a key.
    return outage(f"the response is not what the protocol prescribes ({type(error).__name__})")
