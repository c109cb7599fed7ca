"""Recall by meaning, with the real all-MiniLM-L6-v2."""

import pytest
from aiohttp import web

from callboard import Invalid, Runtime
from tests.llm.llama import CACHE, require
from tests.llm.wire import serve

NOTES = {
    "Which pets does she keep?": "Has a golden retriever called Biscuit",
    "What food should I avoid?": "Is severely allergic to peanuts",
    "How does she earn a living?": "Works as a nurse at the city hospital",
    "Any musical hobbies?": "Plays the cello on Sundays",
}


@pytest.fixture(scope="module")
def minilm():
    folder = CACHE / "minilm"
    require(folder.exists(), "the embedding model is missing: run scripts/embeddings.sh")
    import numpy
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    session = onnxruntime.InferenceSession(folder / "onnx" / "model_quantized.onnx")

    def one(text):
        ids = numpy.array([encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return session.run(None, inputs)[0][0].mean(axis=0)

    return lambda texts: [one(text) for text in texts]


async def keep_notes(runtime):
    for note in NOTES.values():
        await runtime.memory.remember(note, user_id="ann")


async def best(runtime, user_id="ann"):
    found = {query: await runtime.memory.recall(query, user_id=user_id, limit=1) for query in NOTES}
    return {query: memories[0].text for query, memories in found.items() if memories}


@pytest.mark.databases
async def test_a_local_model_finds_what_shares_no_word(store, minilm):
    async with Runtime(store=store) as runtime:
        await keep_notes(runtime)
        assert await best(runtime) == {}
    async with Runtime(store=store, embeddings=minilm) as runtime:
        for query in NOTES:
            await runtime.memory.remember(query, user_id="bob")
        assert await best(runtime) == NOTES
        assert await best(runtime, "cy") == {}
        assert await runtime.memory.recall("pets", user_id="ann", kinds="goal") == []
    async with Runtime(store=store, embeddings=lambda texts: [row[:200] for row in minilm(texts)]) as runtime:
        assert (await runtime.memory.recall("a dog", user_id="ann"))[0].text.endswith("Biscuit")


async def test_an_endpoint_is_used_and_its_outage_leaves_keywords(minilm, caplog):
    async def embed(request, seen):
        rows = [{"index": n, "embedding": row.tolist()} for n, row in enumerate(minilm(seen.body["input"]))]
        return web.json_response({"data": rows[::-1]})

    async def refuse(request, seen):
        return web.json_response({"error": f"bad key {seen.headers['authorization']}"}, status=401)

    async with serve() as server:
        server.answers = [refuse] * 5 + [embed] * 5
        async with Runtime(store=":memory:", embeddings=server.model(api_key="sk-very-secret")) as runtime:
            await keep_notes(runtime)
            assert len(await runtime.memory.recall("cello", user_id="ann")) == 1
            assert await best(runtime) == NOTES
    assert (server.seen[0].path, server.seen[0].body["model"]) == ("/v1/embeddings", "test")
    assert "401" in caplog.text and "very-secret" not in caplog.text


@pytest.mark.parametrize("vectors", [None, [], [[0, 0]], [[float("nan")]], ["text"], [[1e300]]])
async def test_a_useless_vector_is_not_stored(vectors, caplog):
    async with Runtime(store=":memory:", embeddings=lambda texts: vectors) as runtime:
        kept = await runtime.memory.remember("tea", user_id="ann")
        assert await runtime.memory.recall("tea", user_id="ann") == [kept]
    assert "keywords alone" in caplog.text


def test_embeddings_must_be_a_model():
    with pytest.raises(Invalid, match="embeddings"):
        Runtime(store=":memory:", embeddings=True)
