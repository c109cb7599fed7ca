"""Sessions that outgrow a real server's window."""

import pytest

from callboard import Agent, Model, Runtime
from tests.llm.llama import llama_server
from tests.support import of_type

pytestmark = pytest.mark.xdist_group("llama")
WINDOW = 2048
MESSAGES = {
    "english": "On day {} we took the slow train along the coast, ate noodles by the harbour, climbed to the old "
    "lighthouse and watched the boats come in before the rain.",
    "chinese": "第{}天我们坐慢车沿着海岸去了港口看渔船。",
}


@pytest.fixture(scope="module")
def url(thin_model):
    with llama_server(WINDOW, thin_model) as url:
        yield url


def diarist(url, reply, **settings):
    model = Model("openai:smollm", base_url=url, extra_body={"grammar": f'root ::= "{reply}"'}, **settings)
    return Agent("diary", model=model, instructions="Keep the user's diary.")


@pytest.mark.parametrize("window", [None, WINDOW], ids=["window unknown", "window given"])
@pytest.mark.parametrize("language", MESSAGES)
async def test_fifty_messages_finish(url, language, window):
    agent, edits, largest = diarist(url, "OK", context_window=window), 0, 0
    async with Runtime([agent], store=":memory:") as runtime:
        for day in range(50):
            run = await runtime.start(agent, MESSAGES[language].format(day), session_id="s")
            assert (await run.result()).output == "OK"
            edits += len(await of_type(run, "context_edit"))
            largest = max(largest, (await run.result()).usage.input_tokens)
    assert 1 <= edits <= 4 and largest > WINDOW / 3


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_meets_the_end_of_the_window_is_asked_for_again_with_less_history(url, stream):
    reply = "1234567890" * 2  # a token each
    agent = diarist(url, reply)
    async with Runtime([agent], store=":memory:") as runtime:
        first = await runtime.run(agent, "word " * 1800, session_id="s")
        room = WINDOW - first.usage.input_tokens - first.usage.output_tokens
        assert (await runtime.run(agent, "word " * (room - 20), session_id="s", stream=stream)).output == reply
