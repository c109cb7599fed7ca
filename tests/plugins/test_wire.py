"""The line reader, and the schema that describes its lines."""

import asyncio
import json
import socket
import subprocess
import sys

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import CallboardError, Invalid
from callboard.plugins.link import Call, Link
from callboard_protocol import wire
from callboard_protocol.codec import plain
from callboard_protocol.errors import ActorDied, ModelError
from callboard_protocol.messages.store import ReadHead
from callboard_protocol.schema import schema
from tests.plugins.support import ROOT

text = st.text(st.characters(codec=None), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=6,
)
frames = st.fixed_dictionaries(
    {"type": st.sampled_from(["hello", "ready", "ask", "reply", "error", "cancel"]), "id": st.integers(0, 3) | values},
    optional={
        "tag": st.sampled_from(list(wire.kinds())) | text,
        "code": st.sampled_from(["cancelled", "not_found"]) | text,
        **dict.fromkeys(["body", "value", "timeout"], values),
    },
).map(lambda frame: json.dumps(frame).encode())
mangled = st.builds(lambda line, at, junk: line[:at] + junk + line[at + 1 :], frames, st.integers(0, 40), st.binary())
extremes = st.sampled_from([b"[" * 100_000, b'{"type":"reply","id":1,"value":' + b"9" * 5000 + b"}", b"\r", b"\0"])


def read(request):
    wire.read_message(request.tag, plain(request.body))


async def feed_a_link(data):
    ours, theirs = socket.socketpair()
    reader, (_, writer) = asyncio.StreamReader(), await asyncio.open_connection(sock=ours)
    link = Link("the fuzzer", reader, writer, read)
    calls = [Call(ReadHead(run_id="run")) for _ in range(3)]
    for call in calls:
        link.post(call)
    running = asyncio.create_task(link.run())
    theirs.setblocking(False)
    await asyncio.get_running_loop().sock_recv(theirs, 1)  # the asks have been sent
    reader.feed_data(data)
    reader.feed_eof()
    assert await running == "exited"
    link.close(ActorDied("gone"))
    writer.close()
    theirs.close()
    assert all(call.cancelled() or isinstance(call.exception(), CallboardError) for call in calls)


@settings(max_examples=150)
@given(st.lists(frames | mangled | extremes | st.binary(), max_size=8))
def test_no_input_crashes_a_link_or_leaves_an_ask_open(lines):
    asyncio.run(feed_a_link(b"\n".join([*lines, b""])))


@given(st.lists(st.lists(st.sampled_from([b"a", b"\n", b"\xe2\x80\xa8"]), max_size=6).map(b"".join)))
def test_lines_are_the_same_however_the_stream_is_cut(chunks):
    reader = wire.Lines(10_000)
    assert [line for chunk in chunks for line in reader.feed(chunk)] == b"".join(chunks).split(b"\n")[:-1]


@pytest.mark.parametrize("chunks", [[b"123456"], [b"123", b"456\n"], [b"1\n123456\n1\n"]])
def test_a_line_over_the_limit_is_refused(chunks):
    reader = wire.Lines(5)
    assert reader.feed(b"12345\n") == [b"12345"]
    with pytest.raises(Invalid, match="more than 5 bytes"):
        for chunk in chunks:
            reader.feed(chunk)


def test_an_error_keeps_its_class_and_code():
    error = wire.decode(wire.encode(wire.Refusal.of(1, ModelError("down \ud800", code="outage")))).error()
    assert (type(error), error.code, str(error)) == (ModelError, "outage", "down \ufffd")


def shape(value):
    """Without the prose, which may be reworded freely."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if not (key == "description" and type(item) is str)}
    return [shape(item) for item in value] if isinstance(value, list) else value


def test_the_protocol_has_not_changed_unnoticed():
    printed = subprocess.run([sys.executable, "-m", "callboard", "schema"], capture_output=True, check=True).stdout
    assert shape(json.loads(printed)) == shape(json.loads((ROOT / "docs" / "protocol.schema.json").read_text())), (
        "run `callboard schema > docs/protocol.schema.json`, and raise wire.VERSION if a plug-in would break"
    )


def test_the_schema_accepts_the_lines_in_the_manual_and_no_nonsense():
    whole = schema()
    jsonschema.Draft202012Validator.check_schema(whole)

    def fits(value, part):
        return jsonschema.Draft202012Validator({"$defs": whole["$defs"], **part}).is_valid(value)

    manual = (ROOT / "docs" / "protocol.md").read_text().splitlines()
    lines = [line[2:] for line in manual if line.startswith(("> {", "< {"))]
    assert len(lines) >= 8
    asked = {}
    for line, frame in zip(lines, map(json.loads, lines), strict=True):
        assert fits(frame, whole) and wire.decode(line.encode())
        if frame["type"] == "ask":
            asked[frame.get("id")] = whole["messages"][frame["tag"]]
            assert fits(frame["body"], whole["messages"][frame["tag"]]["body"])
        elif frame["type"] == "reply":
            assert fits(frame["value"], asked[frame["id"]]["reply"])
    assert not fits({"id": 1}, whole)
    assert not fits({"status": "splendid"}, whole["messages"]["tools.run"]["reply"])
