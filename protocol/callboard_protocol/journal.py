"""The journal's text: one line an event, as the JSON array [seq, timestamp, step, type, payload].

Within an append, a null timestamp repeats the one before. A transition with no reason has the payload
[scope, previous, status].
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, TypeVar

from .codec import dumps, loads
from .errors import StoreError
from .events import FACTS, Event, Fact, PlanMade, Transition
from .plan import ONE_STEP
from .transitions import Scope

F = TypeVar("F", bound=Fact)

_CONSTANTS: dict[int, str] = {}
_TAG = re.compile(r'"(\w+)",[{[]')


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


def constant(fact: F, payload: str | None = None) -> F:
    """Encode just once a fact that is recorded over and over. The caller keeps it for good."""
    _CONSTANTS[id(fact)] = payload or fact.model_dump_json(exclude_defaults=True)
    return fact


PLAIN_PLAN = constant(PlanMade(version=1, plan=ONE_STEP, plain=True))


@cache
def transition(scope: Scope, previous: str, status: str) -> Transition:
    return constant(Transition(scope=scope, previous=previous, status=status), dumps([scope, previous, status]))


def encode_line(seq: int, timestamp: str, step: str, fact: Fact) -> str:
    """`timestamp` and `step` come as JSON, since many lines in a row share them."""
    payload = _CONSTANTS.get(id(fact)) or fact.__pydantic_serializer__.to_json(fact, exclude_defaults=True).decode()
    return f'[{seq},{timestamp},{step},"{fact.tag}",{payload}]\n'


def last_tag(text: str) -> str:
    """The type of the last event, if there is one, without decoding it."""
    found = _TAG.search(text, text.rfind("\n", 0, -1) + 1)
    return found[1] if found else ""


def decode_lines(text: str) -> Iterator[Line]:
    timestamp = 0.0
    try:
        for seq, stamp, step, tag, payload in loads("[" + text[:-1].replace("\n", ",") + "]"):
            timestamp = timestamp if stamp is None else stamp
            if type(payload) is list:
                yield Line(seq, timestamp, step, transition(*payload))
            elif tag == "plan" and payload.get("plain"):
                yield Line(seq, timestamp, step, PLAIN_PLAN)
            else:
                yield Line(seq, timestamp, step, FACTS[tag].__pydantic_validator__.validate_python(payload))
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(
            "a journal is corrupt or was written by a newer Callboard", code="unreadable_journal"
        ) from error
