"""Messages, facts and their parts behave as values, whichever constructor made them."""

import copy
import dataclasses
import pickle

import pytest
from pydantic import ValidationError

from callboard_protocol.base import trusted
from callboard_protocol.chat import ChatMessage, ToolCall
from callboard_protocol.messages.feed import Delta

CALL = ToolCall(id="c", name="look")
FIELDS = {
    ChatMessage: {"role": "assistant", "calls": (CALL,)},
    Delta: {"run_id": "r", "step": "s", "seq": 1, "kind": "token"},
}


@pytest.fixture(params=[(kind, make) for kind in FIELDS for make in (kind, trusted(kind))])
def value(request):
    kind, make = request.param
    return make(**FIELDS[kind])


def test_it_equals_its_copies(value):
    kind = type(value)
    copies = [
        kind(**FIELDS[kind]),
        value.model_copy(),
        value.model_copy(deep=True),
        kind(**dict(value)),
        copy.deepcopy(value),
        pickle.loads(pickle.dumps(value)),
        kind.model_validate(value.model_dump()),
        kind.model_validate_json(value.model_dump_json()),
    ]
    assert {value, *copies} == {value}


def test_it_cannot_be_changed(value):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, next(iter(FIELDS[type(value)])), "other")


def test_construction_validates():
    message = ChatMessage(role="assistant", calls=[{"id": "c", "name": "look"}])
    assert message.calls == (CALL,)
    assert message.model_copy(update={"content": "hi"}) != message
    with pytest.raises(ValidationError, match="role"):
        ChatMessage(role="nobody")
