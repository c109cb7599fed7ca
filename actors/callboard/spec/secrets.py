"""Keeps one model's credentials out of errors, logs and replies."""

import logging
import re
from urllib.parse import quote

MARK = "[redacted]"
CREDENTIAL_NAME = re.compile("key|token|auth|secret|sig|pass|cookie|credential|code", re.IGNORECASE)
PARTLY_MASKED = r"[\w-]{1,40}\*{3,}[\w-]{0,40}"
# Placeholders such as "ollama" are ordinary words, and cutting them out of a reply would corrupt it.
SHORTEST_IN_REPLIES = 12


class Secrets(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._values: set[str] = set()
        self.in_replies: list[str] = []

    def add(self, name: str, value: str) -> None:
        """Note a header's or a parameter's value. Any may be a credential, whatever its name."""
        bare = re.sub(r"(?i)^(bearer|basic|token) +", "", value)
        spellings = {bare, quote(bare, safe=""), bare.replace("/", "\\/")} - {""}
        self._values |= spellings
        if CREDENTIAL_NAME.search(name) and len(bare) >= SHORTEST_IN_REPLIES:
            self.in_replies += sorted(spellings - set(self.in_replies))

    def redact(self, text: str) -> str:
        """For errors and logs."""
        patterns = [
            re.escape(value) if len(value) >= 8 else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
            for value in sorted(self._values, key=len, reverse=True)
        ]
        return re.sub("|".join([*patterns, PARTLY_MASKED]), MARK, text)

    def strip(self, text: str) -> str:
        """For replies."""
        for value in self.in_replies:
            text = text.replace(value, MARK)
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.redact(record.getMessage()), None
        return True
