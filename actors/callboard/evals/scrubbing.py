"""The redaction that a saved case gets by default. It goes by shape, so it cannot know a name or an address."""

import os
import re
from typing import Any

MIN_SECRET_CHARS = 8
LONG_NUMBER = 10**13
"""Above a time in milliseconds, and below a card's number."""

_LABEL = r"(?:password|passwd|passphrase|secret|token|(?:api|access|private|secret)[-_ ]?key|authorization|cookie|密码)"
_LETTER = r"\w\u00c0-\u1fff\-"
"""Of scripts that put spaces between words, so that an address does not take its sentence with it."""
_SECRET_FIELD = re.compile(rf"{_LABEL}$|^(?:credentials?|pwd|pin|cvv|cvc|ssn)$", re.I)
# Each pattern starts only at the beginning of a word or at a literal, so that the cost stays linear.
_SHAPES = [
    ("secret", r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}-----|\Z))"),
    ("secret", r"://([^\s/:@]{0,256}:[^\s/]{1,256})@"),
    ("secret", r"(?i)\b(?:bearer|basic) ((?=[a-z]{0,64}[0-9_.+/=-]\w|\w{20})[\w.~+/=-]{8,})"),
    ("secret", rf"(?i){_LABEL}\\?[\"']? ?[:=：] ?\\?[\"']((?!\[secret)[^\"'\\\n]{{1,512}})"),
    ("secret", rf"(?i)(?:{_LABEL} ?[:=：]|password is|密码是) ?(?!bearer |basic |\[secret)([^\s\"'\\,;&，。]+)"),
    ("secret", r"(?<![\w-])((?:[sprw]k|gh[pousr]|github_pat|glpat|xox[a-z]|hf|gsk|xai|whsec)[-_][\w-]{16,})"),
    ("secret", r"(?<![\w-])((?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    ("email", rf"(?<![{_LETTER}.+%])([{_LETTER}.+%]+@[{_LETTER}]+(?:\.[{_LETTER}]+)+)"),
    ("iban", r"\b([A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){3,7}(?: ?[A-Z0-9]{1,3})?)\b"),
    ("number", r"(?<![\w.])(\d(?:[ -]?\d){12,17}[\dXx]|\d{3}-\d\d-\d{4})(?!\w)"),
    ("phone", r"(?<![\w+])(\+\d(?:[ .()-]{0,2}\d){7,14}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}|1[3-9]\d{9})(?!\w)"),
    ("ip", r"(?<![\w.])((?:\d{1,3}\.){3}\d{1,3})(?!\.?\w)"),
]
_PATTERNS = [(kind, re.compile(pattern, re.ASCII)) for kind, pattern in _SHAPES]
_FORMS = {"email": "person{}@example.com"}


class Scrubber:
    """Gives each value one placeholder wherever it occurs, so that a case's input, calls and answer still agree."""

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}
        self._secrets = {
            value
            for name, value in os.environ.items()
            if name.endswith(("_KEY", "TOKEN", "SECRET", "PASSWORD")) and len(value) >= MIN_SECRET_CHARS
        }

    def learn(self, value: Any) -> None:
        """Find the secrets that only a label gives away, so that they are replaced where they have none too."""
        self.value(value)
        found = (text for text, placeholder in self._placeholders.items() if placeholder.startswith("[secret"))
        self._secrets |= {text for text in found if len(text) >= MIN_SECRET_CHARS // 2}

    def value(self, value: Any, secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                self._text(key): self.value(item, secret or bool(_SECRET_FIELD.search(key)))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.value(item, secret) for item in value]
        if secret and value and not isinstance(value, bool):
            return self._placeholder("secret", str(value))
        if isinstance(value, int) and value >= LONG_NUMBER:
            return self._placeholder("number", str(value))
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            if secret in text:
                text = text.replace(secret, self._placeholder("secret", secret))
        for kind, pattern in _PATTERNS:
            pieces, end = [], 0
            for found in pattern.finditer(text):
                pieces += [text[end : found.start(1)], self._placeholder(kind, found[1])]
                end = found.end(1)
            text = "".join([*pieces, text[end:]])
        return text

    def _placeholder(self, kind: str, text: str) -> str:
        form = _FORMS.get(kind, f"[{kind}-{{}}]")
        return self._placeholders.setdefault(text, form.format(len(self._placeholders) + 1))
