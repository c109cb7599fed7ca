"""The journal's text: one JSON object a line, one line an event."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from .codec import loads
from .errors import StoreError
from .events import FACTS, Event, Fact

F = TypeVar("F", bound=Fact)

_CONSTANTS: dict[int, str] = {}
_KEPT: list[Fact] = []


class Line(NamedTuple):
    seq: int
    timestamp: float
    step: str | None
    fact: Fact

    def event(self, run_id: str, session_id: str) -> Event:
        return Event(
            run_id=run_id,
            session_id=session_id,
            seq=self.seq,
            step=self.step,
            type=self.fact.tag,
            timestamp=self.timestamp,
            payload=self.fact.model_dump(mode="json"),
        )


def constant(fact: F) -> F:
    """Encode a fact that is recorded over and over just once. It is kept for good."""
    _CONSTANTS[id(fact)] = fact.__pydantic_serializer__.to_json(fact, exclude_defaults=True).decode()
    _KEPT.append(fact)
    return fact


def encode_line(seq: int, timestamp: str, step: str, fact: Fact) -> str:
    """`timestamp` and `step` come as JSON, since many lines in a row share them."""
    payload = _CONSTANTS.get(id(fact)) or fact.__pydantic_serializer__.to_json(fact, exclude_defaults=True).decode()
    return f'{{"seq":{seq},"timestamp":{timestamp},"step":{step},"type":"{fact.tag}","payload":{payload}}}\n'


def decode_lines(text: str) -> Iterator[Line]:
    try:
        for line in loads("[" + text[:-1].replace("\n", ",") + "]"):
            fact = FACTS[line["type"]].model_validate(line["payload"])
            yield Line(line["seq"], line["timestamp"], line["step"], fact)
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            "a journal is corrupt or was written by a newer Callboard", code="unreadable_journal"
        ) from error
