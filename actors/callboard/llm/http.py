"""Connections: httpx over aiohttp, since httpx's own pool collapses under load."""

import logging
import ssl
from collections.abc import AsyncIterable, Awaitable
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import httpx
from httpx_aiohttp import AiohttpTransport

from callboard.spec.model import Model

from .endpoint import Endpoint

CONNECT_TIMEOUT = 30.0
EXTENSIONS = {"timeout": {"connect": CONNECT_TIMEOUT}}
# Permits do the limiting.
LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=30)


class Transports:
    """The connection pools that all of an adapter's models share."""

    def __init__(self) -> None:
        self.cleanup = ExitStack()
        self._pools: dict[tuple[str | None, bool], AiohttpTransport] = {}

    def to(self, endpoint: Endpoint) -> AiohttpTransport:
        scheme, _, host = endpoint.origin.partition("://")
        proxies = getproxies()
        address = None if proxy_bypass(host) else proxies.get(scheme) or proxies.get("all")
        proxy = httpx.Proxy(address if "://" in address else f"http://{address}") if address else None
        if proxy and proxy.auth:
            endpoint.secrets.add("password", unquote(proxy.auth[1]))
        secure = scheme == "https" or (proxy is not None and proxy.url.scheme == "https")
        if (address, secure) not in self._pools:
            # Loading certificates is slow, and plain HTTP needs none.
            verify = secure or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._pools[address, secure] = AiohttpTransport(verify=verify, proxy=proxy, limits=LIMITS)
        return self._pools[address, secure]

    async def close(self) -> None:
        self.cleanup.close()
        for pool in self._pools.values():
            await pool.aclose()


class Post(httpx.Request):
    """A request made of parts that are ready. httpx's own constructor would copy and check each again."""

    def __init__(self, url: httpx.URL, headers: Any, body: bytes) -> None:
        self.method, self.url, self.headers, self.extensions = "POST", url, headers, EXTENSIONS
        self._body = body

    @property
    def content(self) -> bytes:
        return self._body


class Direct:
    """Posts straight through the transport, which costs half as much as going through a client."""

    def __init__(self, transport: AiohttpTransport, headers: dict[str, str]) -> None:
        self._transport = transport
        self._headers = headers

    def post(self, url: httpx.URL, body: bytes) -> Awaitable[httpx.Response]:
        return self._transport.handle_async_request(Post(url, self._headers, body))

    def chunks(self, response: httpx.Response) -> AsyncIterable[bytes]:
        return response.stream  # type: ignore[return-value]

    def close(self, response: httpx.Response) -> Awaitable[None]:
        return response.stream.aclose()  # type: ignore[union-attr]


class ThroughClient:
    """Posts with the user's own client, and so with its hooks, authentication and proxies."""

    def __init__(self, client: httpx.AsyncClient, headers: dict[str, str]) -> None:
        self._client = client
        self._headers = headers

    def post(self, url: httpx.URL, body: bytes) -> Awaitable[httpx.Response]:
        # The model's timeout replaces the client's, whose default of 5 s no model could meet.
        timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT)
        request = self._client.build_request(
            "POST", url, content=body, headers=self._headers, params=url.params or None, timeout=timeout
        )
        return self._client.send(request, stream=True, follow_redirects=False)

    def chunks(self, response: httpx.Response) -> AsyncIterable[bytes]:
        return response.aiter_bytes()

    def close(self, response: httpx.Response) -> Awaitable[None]:
        return response.aclose()


def connect(
    model: Model, endpoint: Endpoint, headers: dict[str, str], transports: Transports
) -> Direct | ThroughClient:
    headers = {"content-type": "application/json", **headers, **endpoint.headers}
    if model.http_client is None:
        ours = {"user-agent": "callboard", "accept-encoding": "identity"}
        return Direct(transports.to(endpoint), ours | headers)
    if endpoint.has_query:  # a client logs each URL that it requests
        logger = logging.getLogger("httpx")
        logger.addFilter(endpoint.secrets)
        transports.cleanup.callback(logger.removeFilter, endpoint.secrets)
    return ThroughClient(model.http_client, headers)
