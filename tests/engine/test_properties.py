"""Properties of the codec, the argument reader and the fold."""

import asyncio
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from callboard import Runtime, StoreError
from callboard_protocol import events as ev
from callboard_protocol.chat import parse_arguments
from callboard_protocol.codec import dumps, loads, plain
from callboard_protocol.fold import fold
from callboard_protocol.journal import decode_lines, encode_line, last_tag
from callboard_protocol.messages.store import ReadFamily
from callboard_protocol.respell import respell
from callboard_protocol.views import outcome
from tests.engine.test_simulation import World

any_text = st.text(st.characters())
scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), any_text, st.binary(), st.dates(), st.datetimes()),
    *(st.decimals(allow_nan=False), st.uuids(), st.timedeltas(), st.complex_numbers(), st.builds(object)),
)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner) | st.tuples(inner), max_leaves=12
)
plain_values = anything.map(plain)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@given(anything)
@example("\ud83d \0 \u2028 \n")
@example([2**70, -(10**5000), float("inf"), iter(int, 1), {1: "a", "1": "b"}])
@example(nested(5000))
def test_whatever_goes_in_is_read_back_from_a_journal_line_exactly(value):
    once = plain(value)
    assert dumps(plain(once)) == dumps(once) == dumps(loads(dumps(once))) == dumps(json.loads(dumps(once)))
    [line] = decode_lines(encode_line(1, "0", "null", ev.ToolResult(call_id="c", output=once)))
    assert dumps(line.fact.output) == dumps(once)


@given(any_text.map(plain), plain_values)
@example('"plan",{', ["run_end", {"a": "\n"}])
def test_the_type_of_the_last_event_is_found_whatever_its_step_and_payload_say(step, output):
    facts = ev.ToolDeferred(call_id="c", note=output), ev.ToolResult(call_id="c", output=output)
    assert last_tag("".join(encode_line(1, "0", dumps(step), fact) for fact in facts)) == "tool_result"


@given(any_text.map(plain) | plain_values.map(dumps) | plain_values.map(dumps).map(dumps))
@example('{"n": 1e999}')
def test_arguments_are_a_plain_object_or_nothing(text):
    arguments = parse_arguments(text)
    assert arguments is None or (type(arguments) is dict and arguments == loads(dumps(arguments)))


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(schema_of, value))}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}.get(type(value), "null")}


@given(plain_values)
def test_respelling_keeps_a_valid_value_and_recovers_one_sent_as_text(value):
    assert dumps(respell(value, schema_of(value))) == dumps(value)
    if not isinstance(value, str):
        assert dumps(respell(dumps(value), schema_of(value))) == dumps(value)


async def generated_run(seed):
    world = World(seed)
    async with Runtime([agent := world.make_agents()], store=":memory:") as runtime:
        run = await runtime.start(agent, "go")
        while (result := await run.result()).status == "paused":
            await world.on_pause(run, result)
        return result.outcome, list(decode_lines((await runtime.engine.store(ReadFamily(run_id=run.id))).events))


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.data())
def test_the_fold_agrees_with_the_live_run_takes_any_prefix_and_rejects_damage(seed, data):
    live, lines = asyncio.run(generated_run(seed))
    [family] = fold(lines)
    assert outcome(family, family.root) == live
    own = lines[: family.root.seq]
    [partial] = fold(own[: data.draw(st.integers(1, len(own) - 1))])
    assert partial.root.end is None
    gap = data.draw(st.integers(1, len(own) - 2))
    move = data.draw(st.sampled_from([n for n, line in enumerate(own) if isinstance(line.fact, ev.Transition)]))
    twice = [*own[: move + 1], own[move]._replace(seq=own[move].seq + 1)]
    for damaged in (own[:gap] + own[gap + 1 :], twice):
        with pytest.raises(StoreError):
            list(fold(damaged))
