"""Prices and context windows, from the data that ships with genai-prices. Nothing is fetched."""

import time
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import Any

from callboard_protocol.errors import Invalid

RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for a million tokens. Cache reads and writes cost the same as input unless given."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        if not all(rate is None or 0 <= rate < float("inf") for rate in astuple(self)):
            raise Invalid(f"prices must be zero or more, not {self}")

    def of(self, input_tokens: int, output_tokens: int, cached: int, written: int) -> float:
        return (
            max(input_tokens - cached - written, 0) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + output_tokens * self.output
        ) / 1e6


class Listing:
    """One model's entry. The library's own sum costs as much as a request, so only its rates are used."""

    def __init__(self, info: Any) -> None:
        self.context_window: int | None = info.context_window
        self._info = info
        self._minute = 0.0
        self._tiers: list[tuple[int, Price]] = []

    def price(self, input_tokens: int) -> Price | None:
        """Today's price for a request of this size."""
        minute = time.time() // 60  # some prices change with the time of day
        if minute != self._minute:
            self._minute, self._tiers = minute, _tiers(self._info.get_prices(datetime.now(UTC)))
        for start, price in self._tiers:
            if input_tokens > start:
                return price
        return None


def look_up(catalogue: str | None, host: str | None, model: str) -> Listing | None:
    """The listing of whoever is at `host`, if they are known, or else of the provider named."""
    from genai_prices.data_snapshot import get_snapshot

    for provider, url in ((None, host and f"https://{host}/"), (catalogue, None)):
        if provider or url:
            try:
                return Listing(get_snapshot().find_provider_model(model, None, provider, url)[1])
            except LookupError:
                pass
    return None


def _tiers(prices: Any) -> list[tuple[int, Price]]:
    """Each price with the input size above which it holds, dearest first."""
    rates = [getattr(prices, name) for name in RATES]
    if rates[0] is None and any(vars(prices).values()):  # it is not sold by the token
        return []
    starts = {-1} | {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    tiers = []
    for start in sorted(starts, reverse=True):
        read, output, cached, written = (_rate_above(start, rate) for rate in rates)
        tiers.append((start, Price(read or 0, output or 0, cached, written)))
    return tiers


def _rate_above(start: int, rate: Any) -> float | None:
    if hasattr(rate, "tiers"):
        rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
    return None if rate is None else float(rate)
