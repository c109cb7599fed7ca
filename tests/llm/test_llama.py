"""A real model server, through each protocol that it speaks."""

import pytest
from pydantic import BaseModel

from callboard import Agent, Model, Runtime
from tests.llm.wire import run_once

pytestmark = pytest.mark.xdist_group("llama")
QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    city: str


@pytest.fixture(params=["openai", "openai-responses", "anthropic"])
def model(request, llama):
    def make(max_output_tokens=48):
        url = llama(512)
        return Model(f"{request.param}:smollm", base_url=url, temperature=0, max_output_tokens=max_output_tokens)

    return make


@pytest.mark.parametrize("stream", [False, True])
async def test_text(model, stream):
    outcome = await run_once(model(), QUESTION, stream=stream)
    assert "Paris" in outcome.result.output
    assert outcome.shown == (outcome.result.output if stream else "")
    assert outcome.result.usage.input_tokens > 20 and outcome.result.usage.output_tokens > 1


async def test_history(model):
    agent = Agent("a", model=model())
    async with Runtime([agent], store=":memory:") as runtime:
        first = await runtime.run(agent, QUESTION, session_id="s")
        second = await runtime.run(agent, "What is the capital of Italy?", session_id="s")
    assert "Rome" in second.output and second.usage.input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
async def test_typed_output(model, stream):
    result = (await run_once(model(), QUESTION, stream=stream, output=Capital)).result
    assert "Paris" in result.output.city


async def test_the_output_limit(model):
    result = (await run_once(model(3), QUESTION)).result
    assert result.status == "failed" and result.text.startswith("The capital")


@pytest.mark.parametrize("stream", [False, True])
async def test_context_overflow(model, stream):
    assert (await run_once(model(), "many words " * 2000, stream=stream)).result.error_code == "context_overflow"
