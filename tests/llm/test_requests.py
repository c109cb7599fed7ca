"""What goes out: settings, typed output, files, reasoning state and caching. And what it costs."""

import base64
import json
import os
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from callboard import Agent, File, Model, Runtime
from callboard.spec.prices import Price
from callboard_protocol.chat import Usage
from tests.llm.wire import PROTOCOLS, REPLIES, chunk, mocked, raw, run_once, say, spy, sse

every_protocol = pytest.mark.parametrize("prefix", PROTOCOLS)
GENUINE = {"openai": "gpt-5", "openai-responses": "gpt-5", "anthropic": "claude-sonnet-5", "gemini": "gemini-3-pro"}
CALL = [("c1", "a", {})]
SETTINGS = {
    "openai": {"max_completion_tokens": 5000, "temperature": 0, "reasoning_effort": "low", "tool_choice": "required"},
    "openai-responses": {"max_output_tokens": 5000, "reasoning": {"effort": "low"}, "store": False},
    "anthropic": {"max_tokens": 5000, "output_config": {"effort": "low"}, "tool_choice": {"type": "any"}},
    "gemini": {
        "generationConfig": {
            "maxOutputTokens": 5000,
            "temperature": 0,
            "thinkingConfig": {"thinkingLevel": "low", "includeThoughts": True},
        },
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
    },
}


@every_protocol
async def test_settings_are_spelt_each_providers_way_and_a_forced_call_happens_once(server, prefix):
    server.answers = [say("", CALL)]
    settings = {"temperature": 0, "max_output_tokens": 5000, "reasoning_effort": "low", "tool_choice": "required"}
    await run_once(server.model(prefix, GENUINE[prefix], **settings), tools=[spy("a", [])])
    assert {key: server.seen[0].body.get(key) for key in SETTINGS[prefix]} == SETTINGS[prefix]
    assert not {"tool_choice", "toolConfig"} & set(server.seen[1].body)


async def test_extra_body_merges_adds_tools_and_removes(server):
    extra = {"reasoning": {"summary": "auto"}, "tools": [{"type": "web_search"}], "store": None}
    await run_once(server.model("openai-responses", reasoning_effort="low", extra_body=extra), tools=[spy("a", [])])
    body = server.seen[0].body
    assert body["reasoning"] == {"effort": "low", "summary": "auto"} and "store" not in body
    assert [tool["type"] for tool in body["tools"]] == ["function", "web_search"]


async def test_older_and_compatible_models_get_their_own_spelling(server):
    await run_once(server.model(max_output_tokens=9))
    await run_once(server.model("anthropic", "claude-haiku-4-5-20251001", reasoning_effort="low"))
    await run_once(server.model("gemini", "gemini-2.5-flash", reasoning_effort="low"))
    chat, anthropic, gemini = (seen.body for seen in server.seen)
    assert chat["max_tokens"] == 9
    assert anthropic["thinking"] == {"type": "enabled", "budget_tokens": 2048}
    assert gemini["generationConfig"]["thinkingConfig"]["thinkingBudget"] == 2048


@every_protocol
async def test_a_request_starts_with_the_bytes_of_the_one_before(server, prefix):
    server.answers = [say("one", CALL), say("", [("c2", "a", {"x": 1}), ("c3", "a", {"x": 2})])]
    await run_once(server.model(prefix), instructions="Be brief.", tools=[spy("a", [])])
    first, second, third = (seen.raw for seen in server.seen)
    assert second.startswith(first[:-2]) and third.startswith(second[:-2])
    assert b"Be brief." in first


async def test_anthropic_is_asked_to_cache_unless_told_not_to(server):
    await run_once(server.model("anthropic"), instructions="Be brief.")
    await run_once(server.model("anthropic", prompt_cache=False), instructions="Be brief.")
    asked, plain = server.seen
    assert asked.body["cache_control"] == asked.body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert b"cache_control" not in plain.raw


class Cat(BaseModel):
    kind: Literal["cat"]
    name: str = Field(min_length=2)


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int = Field(3, ge=0)


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    default: Cat | None = None
    tags: set[str] = set()


class Tree(BaseModel):
    children: list["Tree"] = []


HOME = {"pet": {"kind": "dog", "age": 1}, "default": None, "tags": ["x"]}


def enforced(body):
    for path in (
        "response_format json_schema schema",
        "text format schema",
        "output_config format schema",
        "generationConfig responseJsonSchema",
    ):
        node = body
        for key in path.split():
            node = node.get(key, {})
        if node:
            return node
    return None


@every_protocol
async def test_typed_output_is_native_and_within_the_providers_subset(server, prefix):
    server.answers = [say(json.dumps(HOME))]
    outcome = await run_once(server.model(prefix, GENUINE[prefix]), output=Home, tools=[spy("a", [])])
    schema = enforced(server.seen[0].body)
    assert outcome.result.output == Home(**HOME)
    jsonschema.validate(HOME, schema)
    assert not re.search(r'"(oneOf|discriminator|const|uniqueItems|minLength)"', json.dumps(schema))
    assert "minLength: 2" in schema["$defs"]["Cat"]["properties"]["name"]["description"]
    assert list(schema["properties"]) == ["pet", "default", "tags"]
    if prefix != "gemini":
        assert schema["additionalProperties"] is schema["$defs"]["Dog"]["additionalProperties"] is False
    if prefix.startswith("openai"):
        assert schema["$defs"]["Dog"]["required"] == ["kind", "age"] and b'"strict":true' in server.seen[0].raw


@every_protocol
@pytest.mark.parametrize(
    ("output", "value"), [(list[int], [1]), (dict[str, int], {"value": 1}), (Tree, {"children": [{}]})]
)
async def test_any_type_can_be_the_output(server, prefix, output, value):
    async def obey(request, seen):
        schema = enforced(seen.body)
        assert schema or b"JSON Schema" in seen.raw
        assert not schema or prefix == "gemini" or schema["type"] == "object"
        wrap = schema and "value" in schema.get("properties", ())
        return await say(json.dumps({"value": value} if wrap else value))(request, seen)

    server.answers = [obey]
    result = (await run_once(server.model(prefix, GENUINE[prefix]), output=output)).result
    assert result.output == (Tree(**value) if output is Tree else value)
    if (prefix, output) == ("anthropic", Tree):
        assert enforced(server.seen[0].body) is None
    if prefix.startswith("openai") and output == dict[str, int]:
        assert b'"strict":false' in server.seen[0].raw


@pytest.mark.parametrize(
    "name", ["openai:qwen3", "vllm:x", "openai-responses:x", "anthropic:x", "gemini:gemini-2.5-pro"]
)
async def test_tools_stay_callable_beside_typed_output(server, name):
    ran = []
    server.answers = [say("", CALL), say(f"Here:\n```json\n{json.dumps(HOME)}\n```")]
    outcome = await run_once(server.model(*name.split(":")), output=Home, tools=[spy("a", ran)])
    assert (outcome.result.output, ran) == (Home(**HOME), [("a", {})])
    assert enforced(server.seen[0].body) is None and b"JSON Schema" in server.seen[0].raw


@every_protocol
async def test_files_reach_the_model_from_the_user_and_from_tools(server, prefix):
    image, pdf, shot = (File(data=os.urandom(30), media_type=t) for t in ("image/png", "application/pdf", "image/jpeg"))
    notes = File(data="晴".encode(), media_type="text/plain; charset=utf-8")
    archive = File(data=b"PK", media_type="application/zip", name="all.zip")
    server.answers = [say("", [("c1", "a", {}), ("c2", "b", {})])]
    tools = [spy("a", [], shot), spy("b", [])]
    outcome = await run_once(server.model(prefix), ["Look.", image, pdf, notes, archive], tools=tools)
    sent = server.seen[1].raw.decode()
    for file in (image, pdf, shot):
        encoded = base64.b64encode(file.data).decode()
        assert sent.count(encoded) == 1 and encoded not in str(outcome.events)
    assert "晴" in sent and "all.zip (application/zip, 2 bytes) cannot be shown" in sent
    if prefix == "openai":
        roles = [message["role"] for message in server.seen[1].body["messages"]]
        assert roles == ["user", "assistant", "tool", "tool", "user"]
    if prefix == "gemini":
        kinds = [[next(iter(part)) for part in turn["parts"]] for turn in server.seen[1].body["contents"][2:]]
        assert kinds == [["functionResponse"] * 2, ["text", "inlineData"]]


def signed(prefix):
    """A reply with a call and reasoning state."""
    body, _ = REPLIES[prefix]("Let me see.", [("call.with:odd/letters" * 4, "a", {})])
    if prefix == "openai":
        message = body["choices"][0]["message"]
        message["reasoning_content"] = "THOUGHT"
        message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "SIGNED"}}
    elif prefix == "openai-responses":
        summary = [{"type": "summary_text", "text": "THOUGHT"}]
        body["output"].insert(0, {"type": "reasoning", "summary": summary, "encrypted_content": "SIGNED"})
    elif prefix == "anthropic":
        body["content"].insert(0, {"type": "thinking", "thinking": "THOUGHT", "signature": "SIGNED"})
    else:
        body["candidates"][0]["content"]["parts"].insert(0, {"thought": True, "text": "THOUGHT"})
        body["candidates"][0]["content"]["parts"][-1]["thoughtSignature"] = "SIGNED"
    return raw(body)


async def converse(store, model):
    agent = Agent("a", model=model, tools=[spy("a", [])])
    async with Runtime([agent], store=store) as runtime:
        assert (await runtime.run(agent, "hi", session_id="s")).output == "done"


@every_protocol
async def test_reasoning_state_goes_back_after_a_restart_and_only_to_its_maker(server, tmp_path, prefix):
    server.answers = [signed(prefix)]
    await converse(tmp_path / "runs.db", server.model(prefix))
    await converse(tmp_path / "runs.db", server.model(prefix))
    assert b"SIGNED" in server.seen[1].raw and server.seen[2].raw.startswith(server.seen[1].raw[:-2])

    client, elsewhere = mocked()
    await converse(tmp_path / "runs.db", Model(f"{prefix}:test", base_url="https://other.example", http_client=client))
    for other in [*PROTOCOLS, "mistral"]:
        await converse(tmp_path / "runs.db", server.model(other, "another"))
    for seen in [*elsewhere, *server.seen[3:]]:
        assert b"Let me see." in seen.raw and not re.search(b"SIGNED|THOUGHT", seen.raw)
    chat, _, anthropic, gemini, mistral = (seen.body for seen in server.seen[3:])
    assert gemini["contents"][1]["parts"][1]["thoughtSignature"] == "skip_thought_signature_validator"
    use, result = anthropic["messages"][1]["content"][1], anthropic["messages"][2]["content"][0]
    assert use["id"] == result["tool_use_id"] and re.fullmatch(r"[\w-]+", use["id"])
    assert len(chat["messages"][2]["tool_call_id"]) <= 40
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral["messages"][2]["tool_call_id"])


@every_protocol
async def test_reasoning_is_stored_once(server, prefix):
    server.answers = [signed(prefix)]
    stored = json.dumps((await run_once(server.model(prefix), tools=[spy("a", [])])).replies[0])
    assert [stored.count(text) for text in ("THOUGHT", "SIGNED", "Let me see.")] == [1, 1, 1]


async def test_rejected_signatures_are_left_out_from_then_on(server):
    rejection = {"error": {"message": "Invalid `signature` in `thinking` block. It is bound to another conversation."}}
    server.answers = [signed("anthropic"), raw(rejection, 400), say("", CALL)]
    assert (await run_once(server.model("anthropic"), tools=[spy("a", [])])).result.output == "done"
    assert [b"SIGNED" in seen.raw for seen in server.seen] == [False, True, False, False]


async def test_rejected_signatures_stay_out_after_a_fallback_has_had_a_turn(server):
    rejection = {"error": {"message": "Invalid `signature` in `thinking` block."}}
    server.answers = [signed("anthropic"), raw(rejection, 400), raw("", 503), say("", CALL)]
    models = [server.model("anthropic", retries=0), server.model("openai", "spare")]
    assert (await run_once(models, tools=[spy("a", [])])).result.output == "done"
    assert [seen.body["model"] for seen in server.seen] == ["test", "test", "test", "spare", "test"]
    assert [b"SIGNED" in seen.raw for seen in server.seen] == [False, True, False, False, False]


async def test_anthropic_gets_no_signature_over_a_history_that_has_changed(server, tmp_path):
    server.answers = [signed("anthropic")]
    for instructions in ("Be brief.", "Be thorough."):
        agent = Agent("a", model=server.model("anthropic"), instructions=instructions, tools=[spy("a", [])])
        async with Runtime([agent], store=tmp_path / "runs.db") as runtime:
            await runtime.run(agent, "hi", session_id="s")
    assert [b"SIGNED" in seen.raw for seen in server.seen] == [False, True, False]


async def test_a_budget_lowers_the_output_limit_but_never_raises_it(server):
    await run_once(server.model(max_output_tokens=50), max_tokens=100_000)
    await run_once(server.model(), max_tokens=100_000)
    assert server.seen[0].body["max_tokens"] == 50 < server.seen[1].body["max_tokens"] < 100_000


async def test_streamed_reasoning_details_go_back_whole(server):
    def detail(**fields):
        return chunk(reasoning=fields.get("text"), reasoning_details=[{"type": "reasoning.text", "index": 0, **fields}])

    call = {"index": 0, "id": "c1", "function": {"name": "a", "arguments": "{}"}}
    events = [detail(text="Hm"), detail(text="m."), detail(signature="S"), chunk("tool_calls", tool_calls=[call])]
    server.answers = [raw(sse(*events))]
    outcome = await run_once(server.model("openrouter"), stream=True, tools=[spy("a", [])])
    assert server.seen[1].body["messages"][1]["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Hmm.", "signature": "S"}
    ]
    assert "".join(event.payload["text"] for event in outcome.events if event.type == "reasoning") == "Hmm."


async def test_deepseek_always_gets_reasoning_beside_calls(server):
    server.answers = [say("", CALL)]
    await run_once(server.model("deepseek"), tools=[spy("a", [])])
    assert server.seen[1].body["messages"][1]["reasoning_content"] == ""


@pytest.mark.parametrize("tokens", [1000, 200_000, 300_000])
@pytest.mark.parametrize(
    ("name", "vendor"),
    [("openai:gpt-5", "openai"), ("anthropic:claude-sonnet-4-5", "anthropic"), ("gemini:gemini-2.5-pro", "google")],
)
def test_cost_agrees_with_the_price_list(name, vendor, tokens):
    import genai_prices

    theirs = genai_prices.Usage(input_tokens=tokens, output_tokens=70, cache_read_tokens=300, cache_write_tokens=200)
    listed = genai_prices.calc_price(theirs, name.partition(":")[2], provider_id=vendor)
    usage = Usage(input_tokens=tokens, output_tokens=70, cached_tokens=300, cache_write_tokens=200)
    assert Model(name).cost_of(usage) == pytest.approx(float(listed.total_price))
    assert Model(name).context_window == listed.model.context_window


async def test_cost_is_listed_overridden_or_unknown(server):
    async def cost(name, **settings):
        return (await run_once(server.model(name=name, **settings))).result.usage.cost

    assert await cost("gpt-5") == pytest.approx((60 * 1.25 + 40 * 0.125 + 10 * 10) / 1e6)
    assert await cost("gpt-5", price=Price(input=1, output=2)) == pytest.approx(120 / 1e6)
    assert await cost("unheard-of") is None
    assert Model("openai:unheard-of").context_window is None
    assert Model("openai:gpt-5", context_window=99).context_window == 99
