"""Embeddings from an OpenAI-compatible endpoint, under the same rules for keys and proxies as a chat model."""

import asyncio
from functools import cached_property
from typing import Any

import httpx

from callboard.spec.model import Model
from callboard_protocol.codec import dumps, loads
from callboard_protocol.errors import Invalid, ModelError

from .endpoint import Endpoint
from .http import Direct, ThroughClient, Transports, connect


class RemoteEmbeddings:
    def __init__(self, model: Model | str) -> None:
        self._model = Model(model) if isinstance(model, str) else model
        if self._model.prefix in ("anthropic", "gemini"):
            raise Invalid("embeddings need an OpenAI-compatible endpoint: Model('openai:NAME', base_url=...)")
        self.name = self._model.name
        self._transports = Transports()

    @cached_property
    def _line(self) -> tuple[Endpoint, Direct | ThroughClient]:
        endpoint = Endpoint(self._model)
        return endpoint, connect(self._model, endpoint, {}, self._transports)

    async def __call__(self, texts: list[str]) -> list[Any]:
        endpoint, line = self._line
        body = dumps({"model": self._model.id, "input": texts, **self._model.extra_body}).encode()
        try:
            async with asyncio.timeout(self._model.timeout):
                response = await line.post(httpx.URL(endpoint.url("/embeddings")), body)
                try:
                    answer = b"".join([chunk async for chunk in line.chunks(response)])
                finally:
                    await response.aclose()
            if response.status_code == 200:
                return [row["embedding"] for row in sorted(loads(answer)["data"], key=lambda row: row["index"])]
            fault = f"status {response.status_code}: {endpoint.secrets.redact(answer.decode(errors='replace'))[:300]}"
        except Exception as error:  # its text may hold the address, and so a credential
            fault = type(error).__name__
        raise ModelError(f"{self.name} gave no embeddings ({fault})")

    async def aclose(self) -> None:
        await self._transports.close()
        vars(self).pop("_line", None)
        self._transports = Transports()
