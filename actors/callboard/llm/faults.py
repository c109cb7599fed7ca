"""Why an attempt failed, named by what the user must do about it."""

import re
import time
from collections.abc import Mapping
from typing import Any

from callboard_protocol.codec import as_text, plain

# Only the start of an error is read, since a gateway may send a whole page.
MAX_ERROR_TEXT = 16_384

OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt (is )?too long|input is too long"
    r"|maximum context length|exceeds? (the )?(available |model's )?context|input token count.{0,40}exceeds"
    r"|maximum (model|prompt) length|range of input length|reduce the length of the messages"
)
NO_MONEY = re.compile(
    r"insufficient[_ ](quota|balance|credits)|credit[_ ]balance|spend[_ ]limit"
    r"|billing_(hard_limit|error|not_active)|specified (workspace )?api usage limits|arrearage"
)
BAD_KEY = re.compile(r"api_key_invalid|invalid_api_key|authentication_error|api key (not valid|expired)")
NO_MODEL = re.compile(
    r"model_not_found|model_decommissioned|invalid[_ ]model|not a valid model"
    r"|model.{0,80} (does )?not (exist|found)"
)
FILTERED = re.compile(r"content_filter|content_policy_violation|data_inspection_failed|invalid_prompt")
RATE_LIMITED = re.compile(r"rate_limit|resource_exhausted")
NEVER_FITS = re.compile(r"request too large|perday")
MISCONFIGURED = re.compile(r"--jinja|--enable-auto-tool-choice|mmproj")
STALE_STATE = re.compile(r"signature|encrypted[_ ]content|`(redacted_)?thinking`")
RETRY_DELAY = re.compile(r'"retrydelay":"(\d+(?:\.\d+)?)s"')

ADVICE = {
    "bad_key": "Check the API key.",
    "unknown_model": "Check the model's name and base_url.",
    "out_of_money": "Add credit or raise the account's spending limit.",
    "rate_limit": "Set rpm= or tpm= on the Model, send less, or raise the account's limits.",
    "context_overflow": "Send less, or set max_context_tokens= on the Agent.",
}


class Fault(Exception):
    """One attempt failed. The text may hold credentials until the route has redacted it."""

    def __init__(
        self, code: str, text: str, *, retry: bool = False, wait: float | None = None, stale: bool = False
    ) -> None:
        self.code = code
        self.text = text
        self.retry = retry
        self.wait = wait
        """How long the provider asked us to stay away."""
        self.stale = stale
        """Whether the request may pass if written anew, above all without the reasoning state in it."""


def outage(text: str) -> Fault:
    return Fault("outage", text, retry=True)


def refused(status: int, headers: Mapping[str, str], body: Any) -> Fault:
    """The fault behind a status other than 200."""
    facts = _facts(body)
    code, retry = _classify(status, facts)
    if code in ("outage", "rate_limit", "bad_request") and "x-should-retry" in headers:
        retry = headers["x-should-retry"] == "true"
    text = "a redirect, which is never followed; check base_url" if 300 <= status < 400 else _message(body)
    stale = code == "bad_request" and bool(STALE_STATE.search(facts))
    return Fault(code, f"HTTP {status}: {text}", retry=retry, wait=_wait(headers, facts), stale=stale)


def reported(error: Any) -> Fault:
    """The fault behind an error that came after status 200."""
    facts = _facts(error)
    status = error.get("status_code") or error.get("code") if isinstance(error, dict) else None
    if type(status) is not int or not 400 <= status < 600:
        status = 429 if RATE_LIMITED.search(facts) else 0
    code, retry = _classify(status, facts)
    # The request was accepted, so whatever went wrong may not happen again.
    return Fault(code, _message(error), retry=retry or code == "bad_request", wait=_wait({}, facts))


def _classify(status: int, facts: str) -> tuple[str, bool]:
    if status == 402 or NO_MONEY.search(facts):
        return "out_of_money", False
    if status == 429 or (status == 413 and RATE_LIMITED.search(facts)):
        return "rate_limit", not NEVER_FITS.search(facts)
    if status == 413 or OVERFLOW.search(facts):
        return "context_overflow", False
    if status < 500:
        if status != 401 and NO_MODEL.search(facts):
            return "unknown_model", False
        if FILTERED.search(facts):
            return "refusal", False
        if status in (401, 403) or BAD_KEY.search(facts):
            return "bad_key", False
    if status == 404:
        return "unknown_model", False
    if MISCONFIGURED.search(facts):
        return "bad_request", False
    if status in (0, 408, 409) or status >= 500:
        return "outage", True
    return "bad_request", "tool_use_failed" in facts  # the model's slip, which it may not repeat


def _facts(body: Any) -> str:
    return as_text(plain(body))[:MAX_ERROR_TEXT].lower()


def _message(body: Any) -> str:
    """The sentence inside any provider's error."""
    body = plain(body)
    while isinstance(body, dict | list) and body:
        if isinstance(body, list):
            body = body[0]
            continue
        if isinstance(body.get("metadata"), dict) and body["metadata"].get("raw"):
            return f"{body.get('message')}: {body['metadata']['raw']}"
        key = next((key for key in ("message", "error", "detail") if body.get(key)), None)
        if key is None:
            break
        body = body[key]
    return as_text(body) or "no reason given"


def _wait(headers: Mapping[str, str], facts: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    if (date := parsedate_tz(headers.get("retry-after", ""))) and 1970 < date[0] < 9999:
        return max(mktime_tz(date) - time.time(), 0)
    delay = RETRY_DELAY.search(facts)
    return float(delay[1]) if delay else None
