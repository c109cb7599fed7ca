"""Where a model is, and which credentials go there.

A key from the environment goes only to its provider's own address, or to the one that the same environment
names in its place. Any other address gets a key only through `api_key=`.
"""

import base64
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from callboard.spec.model import Model, is_http_url
from callboard.spec.providers import PROVIDERS, Provider
from callboard_protocol.errors import ModelError

from ..spec.secrets import Secrets

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t -~]*")
VERSIONS = {"anthropic": "/v1", "gemini": "/v1beta"}


class Endpoint:
    def __init__(self, model: Model) -> None:
        self.secrets = Secrets()
        provider = PROVIDERS[model.prefix]
        from_environment = os.environ.get(provider.base_variable or "", "").strip()
        base_url = model.base_url or from_environment or provider.base_url
        if not base_url or not is_http_url(base_url):
            advice = f"set {provider.base_variable} to an http or https address, or pass base_url= to Model"
            raise ModelError(f"{model.name} has no address: {advice}", code="bad_request")
        self._url = urlsplit(base_url)
        self.origin = _origin(base_url)
        self.official = self.origin in _origins(provider)
        self.provider = provider if self.official else _provider_at(self.origin, provider)
        self._path = self._url.path.rstrip("/")
        version = VERSIONS.get(provider.protocol, "")
        if not model.base_url and not re.search(r"/v\d\w*$", self._path):
            self._path += version  # these vendors' own clients read the variable without it

        named = is_http_url(from_environment) and self.origin == _origin(from_environment)
        trusted = named or provider.self_hosted or self.origin in _origins(self.provider)
        variables = provider.key_variables if named else self.provider.key_variables
        found = next((name for name in variables if os.environ.get(name, "").strip()), None)
        key = model.api_key
        self.key_advice = "Check api_key= on the Model."
        if key is None and trusted:
            key = os.environ[found] if found else None
            self.key_advice = f"Check {found or variables[0]}."
        elif key is None:
            self.key_advice = f"Pass api_key= to Model, since {variables[0]} is not sent to this address."
        self.headers = self._headers(model, (key or "").strip())
        needs_key = self._url.scheme == "https" and self.origin in _origins(self.provider)
        if needs_key and not model.http_client and not {"authorization", provider.key_header} & {*self.headers}:
            advice = f"set {variables[0]}, or pass api_key= to Model"
            raise ModelError(f"{model.name} needs an API key: {advice}", code="bad_key")

    def url(self, path: str) -> str:
        path, _, query = path.partition("?")
        query = "&".join(filter(None, (self._url.query, query)))
        return f"{self.origin}{self._path}{path}{'?' if query else ''}{query}"

    @property
    def has_query(self) -> bool:
        return bool(self._url.query)

    def _headers(self, model: Model, key: str) -> dict[str, str]:
        headers = {}
        if self._url.username or self._url.password:
            user, password = unquote(self._url.username or ""), unquote(self._url.password or "")
            headers["authorization"] = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
            self.secrets.add("user", user)
            self.secrets.add("password", password)
        if key:
            name = self.provider.key_header
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        headers |= {name.lower(): str(value).strip() for name, value in model.extra_headers.items()}
        for name, value in headers.items():
            if not (HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(value)):
                code = "bad_key" if name == self.provider.key_header else "bad_request"
                what = "the API key" if code == "bad_key" else "one of extra_headers"
                raise ModelError(f"{model.name}: {what} holds a character that no header may", code=code)
        client = model.http_client
        theirs = [*client.headers.items(), *client.params.items()] if client else []
        for name, value in (*headers.items(), *parse_qsl(self._url.query), *theirs):
            if name not in ("accept", "accept-encoding", "connection", "user-agent"):
                self.secrets.add(name, value)
        return headers


def _origin(url: str) -> str:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    return f"{parts.scheme}://{host.removesuffix(':443' if parts.scheme == 'https' else ':80')}"


def _origins(provider: Provider) -> list[str]:
    return [_origin(url) for url in (provider.base_url, *provider.other_urls) if url]


def _provider_at(origin: str, named: Provider) -> Provider:
    """`openai:` with another provider's address means that provider, with its habits and its own key."""
    if named is not PROVIDERS["openai"]:
        return named
    for provider in PROVIDERS.values():
        if provider.protocol == "chat" and origin.startswith("https:") and origin in _origins(provider):
            return provider
    return named
