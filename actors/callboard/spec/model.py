"""Which model an agent talks to, and how."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

from callboard_protocol.chat import Reply, Usage
from callboard_protocol.codec import plain
from callboard_protocol.errors import Invalid
from callboard_protocol.messages.llm import Complete

from .prices import Listing, Price, look_up
from .providers import PROVIDERS

if TYPE_CHECKING:
    import httpx

Emit = Callable[[Literal["token", "reasoning"], str], None]

MAX_WAIT = 120.0
"""A provider that asks for a longer wait than this counts as down."""


class Model:
    """A model behind an HTTP API, named as `prefix:name`. Making one needs no key and no network.

    Args:
        base_url: Ends in the API's version, such as `/v1`.
        api_key: Defaults to the provider's environment variable, but only for the provider's own address.
        timeout: The longest silence, in seconds.
        max_duration: The longest that one attempt may take, however lively. At least `timeout`.
        retries: Attempts after the first, where waiting can help.
        max_concurrency: Calls on the wire at once.
        rpm: Requests a minute, shared by every agent that names this model.
        tpm: Likewise for input and output tokens.
        tool_choice: "auto", "none", "required" or a tool's name. The last two bind only the call that
            follows a user's message, so that the model can answer afterwards.
        prompt_cache: Whether to ask for prompt caching where it is not automatic.
        extra_body: Merged into every request. None removes a field.
        http_client: Used in place of the built-in transport, and never closed.
        context_window: Overrides the listed size, in tokens.
        price: Overrides the listed price.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 180,
        max_duration: float = 1800,
        retries: int = 4,
        max_concurrency: int = 1000,
        rpm: float | None = None,
        tpm: float | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_output_tokens: int | None = None,
        reasoning_effort: str | None = None,
        tool_choice: str | None = None,
        prompt_cache: bool = True,
        extra_body: Mapping[str, Any] | None = None,
        extra_headers: Mapping[str, str] | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        context_window: int | None = None,
        price: Price | None = None,
    ) -> None:
        self.name = name
        self.prefix, _, self.id = name.partition(":")
        self._check_name()
        _check_positive((int, float), timeout=timeout, max_duration=max_duration, rpm=rpm, tpm=tpm)
        _check_positive(
            (int,),
            max_concurrency=max_concurrency,
            max_output_tokens=max_output_tokens,
            context_window=context_window,
        )
        if type(retries) is not int or retries < 0:
            raise Invalid(f"retries must be a whole number, zero or more, not {retries!r}")
        if price is not None and not isinstance(price, Price):
            raise Invalid("price must be a Price, such as Price(input=1.25, output=10)")
        if not isinstance(api_key, str | None):
            raise Invalid(f"api_key must be a string, not {type(api_key).__name__}")
        if base_url is not None and not is_http_url(base_url):
            raise Invalid("base_url must be an http or https address, such as http://localhost:8000/v1")
        self.base_url = base_url
        self.api_key = api_key
        self.timeout = timeout
        self.max_duration = max(max_duration, timeout)
        self.retries = retries
        self.max_concurrency = max_concurrency
        self.rpm = rpm
        self.tpm = tpm
        self.temperature = temperature
        self.top_p = top_p
        self.max_output_tokens = max_output_tokens
        self.reasoning_effort = reasoning_effort
        self.tool_choice = tool_choice
        self.prompt_cache = prompt_cache
        self.extra_body: dict[str, Any] = plain(extra_body or {})
        self.extra_headers = dict(extra_headers or {})
        self.http_client = http_client
        self.given_window = context_window
        self.given_price = price

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def context_window(self) -> int | None:
        """How many tokens fit in a request, if that is known."""
        return self.given_window or (self.listing.context_window if self.listing else None)

    @property
    def longest_silence(self) -> float:
        """Seconds that a call can take with nothing to show: every attempt, the waits between, a turn in a quota."""
        turn = 60 / min(self.rpm or 1, 1) if self.rpm or self.tpm else 0
        return (self.timeout + turn) * (self.retries + 1) + MAX_WAIT * self.retries

    @property
    def price(self) -> Price | None:
        """The price of a small request, if one is known."""
        return self.price_for(0)

    def price_for(self, input_tokens: int) -> Price | None:
        """Some models charge more for a long request."""
        return self.given_price or (self.listing.price(input_tokens) if self.listing else None)

    def cost_of(self, usage: Usage) -> float | None:
        """What one call with this usage costs in US dollars, if a price is known."""
        price = self.price_for(usage.input_tokens)
        if price is None:
            return None
        return price.of(usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens)

    @cached_property
    def listing(self) -> Listing | None:
        """The first use in a process loads the price list."""
        return look_up(PROVIDERS[self.prefix].catalogue, urlsplit(self.base_url or "").hostname, self.id)

    def _check_name(self) -> None:
        if self.prefix not in PROVIDERS or not self.id.strip():
            raise Invalid(
                f"a model is named 'prefix:name', such as 'openai:gpt-5', not {self.name!r}; "
                f"the prefixes are {', '.join(PROVIDERS)}"
            )


class LocalModel(Model):
    """A model that answers in this process, under any prefix. Subclass it and write `complete`."""

    async def complete(self, request: Complete, emit: Emit) -> Reply:
        """Answer one request, passing any pieces to `emit` on the way.

        Raise `ModelError` to fail. The codes `outage` and `rate_limit` are retried.
        """
        raise NotImplementedError

    @cached_property
    def listing(self) -> None:
        return None

    def _check_name(self) -> None:
        pass


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check_positive(kinds: tuple[type, ...], **settings: float | None) -> None:
    for name, value in settings.items():
        optional = name not in ("timeout", "max_duration", "max_concurrency")
        if not (value is None and optional) and not (type(value) in kinds and 0 < (value or 0) < float("inf")):
            kind = "number" if float in kinds else "whole number"
            raise Invalid(f"{name} must be a {kind} above zero, not {value!r}")
