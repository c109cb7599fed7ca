import pytest

from callboard import Conflict, File, Invalid, Runtime
from callboard.evals import evaluate, load_cases, save_case
from tests.evals.recorded import Settled


@pytest.fixture
async def runtime(write):
    [case] = load_cases(write("{name: first, input: a, expect: {equals: a}}"))
    async with Runtime(case.app.agents, store=":memory:") as runtime:
        yield runtime


@pytest.mark.parametrize("file", ["cases.yaml", "more.jsonl"])
async def test_a_saved_run_is_a_case_that_passes_with_no_tool_run(runtime, tmp_path, file):
    inputs = ["look:a look:bad look:a send:ann@corp.test", "no", "1e3", "1.10", "TRUE", " ", "a\x85\u2028\0\r\n北京"]
    await runtime.run("echo", "look:earlier", session_id="s")
    for number, text in enumerate(inputs):
        result = await runtime.run("echo", text, context={"text": text}, session_id=None if number else "s")
        await save_case(runtime, result.run_id, tmp_path / file, tags=["saved"])
    (tmp_path / "sent").unlink()
    cases = load_cases(tmp_path, tags=["saved"])
    assert [case.failures for case in (await evaluate(cases)).cases] == [[]] * len(inputs)
    assert [case.spec.context["text"] for case in cases[1:]] == inputs[1:]
    assert [message.role for message in cases[0].spec.history] == ["user", "assistant", "tool", "assistant"]
    assert not (tmp_path / "sent").exists() and "ann@" not in (tmp_path / file).read_text("utf-8")
    with pytest.raises(Conflict, match="already has a case"):
        await save_case(runtime, result.run_id, tmp_path / file)


async def test_a_resolved_outcome_becomes_the_stub(tmp_path):
    scene = Settled()
    agent = scene.build()
    async with Runtime([agent], store=":memory:") as runtime:
        case = await save_case(runtime, (await scene.drive(runtime, agent)).run_id, tmp_path / "a.yaml")
    assert case["stubs"] == {"send": [{"result": "it went"}]}


PRIVATE = {
    "mail {}.": "ann.lee+x@corp.test",
    "邮箱是{}谢谢": "li@corp.test",
    "mail {} now": "josé@bücher.test",
    "key {}": "sk-proj-" + "a1B2" * 8,
    "Authorization: Bearer {}": "abc123.def456",
    "my password is {} ok": "hunter2!",
    '{{"api_key": "{}"}}': "two words",
    "https://host.test/?access_token={}&a=1": "zzz9",
    "postgresql://app:{}@db/main": "s3cr3t",
    "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----": "MIIEow",
    "card {}": "4111 1111 1111 1111",
    "call {}": "+44 20 7946 0958",
    "电话{}": "13800138000",
    "ssn {}": "078-05-1120",
    "to {}": "DE89 3704 0044 0532 0130 00",
    "from {}": "203.0.113.7",
    "it is {}": "from-the-environment",
}


async def test_secrets_and_personal_data_are_replaced_by_default(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "from-the-environment")
    harmless = "Order A100 of 2024-01-02 costs 1234.50 for basic understanding, in 3 tokens."
    text = "\n".join([*(form.format(value) for form, value in PRIVATE.items()), "unlabelled opensesame", harmless])
    context = {"Password": "opensesame", "max_tokens": 5, "who": "Ann Lee", "card": 4111111111111111}
    result = await runtime.run("echo", text, user_id="ann77", context=context)
    case = await save_case(runtime, result.run_id, tmp_path / "a.jsonl", redact=lambda text: text.replace("Lee", "X"))
    saved = (tmp_path / "a.jsonl").read_text("utf-8")
    private = [*PRIVATE.values(), "opensesame", "ann77", "Lee", "jos", "bücher", "4111"]
    assert [value for value in private if value in saved] == []
    assert harmless in saved and "谢谢" in saved and case["context"]["max_tokens"] == 5
    assert case["input"] == case["expect"]["equals"]
    assert (await save_case(runtime, result.run_id, tmp_path / "b.jsonl", redact=False))["input"] == text


async def test_files_are_saved_only_without_redaction(runtime, tmp_path):
    result = await runtime.run("echo", ["see", File(data=b"photo", media_type="image/png")])
    with pytest.raises(Invalid, match="cannot be redacted"):
        await save_case(runtime, result.run_id, tmp_path / "a.yaml")
    await save_case(runtime, result.run_id, tmp_path / "a.yaml", redact=False)
    [case] = load_cases(tmp_path / "a.yaml")
    assert [(tmp_path / name).read_bytes() for name in case.spec.files] == [b"photo"]
