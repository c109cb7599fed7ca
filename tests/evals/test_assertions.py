import pytest

from callboard import Invalid, Runtime
from callboard.evals import evaluate, load_cases
from callboard.evals.cases import Expect
from callboard.testing import ScriptedModel

# An assertion, an input that meets it and one that does not.
KINDS = [
    ("equals: hi", "' hi '", "hi there"),
    ("equals: no", "no", "'false'"),
    ("equals: 1.10", "1.10", "1.1"),
    ("equals: 2024-01-02", "2024-01-02", "2024-1-2"),
    ("equals: 12:30", "12:30", "750"),
    ("equals: 007", "007", "7"),
    ("equals: {a: 1, b: [true]}", """'{"b": [true], "a": 1.0}'""", """'{"a": 1, "b": [1]}'"""),
    ("contains: [北京, café]", '"cafe\\u0301 北京"', "café"),
    ("not_contains: sorry", "fine", "so sorry"),
    (r"matches: '^\d+$'", "123", "12a"),
    ("schema: {type: object, required: [a]}", """'{"a": 1}'""", "not JSON"),
    ("schema: {required: [a]}", """'{"a": 1}'""", "not JSON"),
    ("schema: {items: {type: integer}}", "'[1]'", "'1'"),
    ("function: is_short", "hi", "hello"),
    ("function: is_cheap", "hi", "a much longer answer"),
    ("function: insists", "hi", "bye"),
    ("function: complains", "hi", "bye"),
    ("judge: It is polite.", "tea please", "tea"),
    ("check: false", "wrong", "right"),
    ("status: failed", "' '", "hi"),
    ("tools: look", "look:a", "hi"),
    ("only_tools: []", "hi", "look:a"),
    ("forbidden_tools: send", "look:a", "send:a"),
    ("order: [look, send]", "look:a look:b send:a", "send:a look:a"),
    ("calls: {tool: look, arguments: {key: 10}}", "look:10", "look:b"),
    ("calls: {tool: look, times: 1}", "look:a", "look:a look:b"),
    ("max_duplicates: 0", "look:bad look:bad look:a", "look:a look:b look:a"),
    ("max_steps: 1", "hi", "look:a"),
    ("max_steps: '1'", "hi", "look:a"),
    ("max_tokens: 4.0", "hi", "look:a"),
    ("max_cost: 0.004", "hi", "look:a"),
]
ALWAYS_FAIL = ["max_seconds: 0", "replans: 1", "error: outage"]


async def failures(write, *cases, **options):
    text = "".join(f"- {{name: case {number}, {case}}}\n" for number, case in enumerate(cases))
    return [case.failures for case in (await evaluate(load_cases(write(text)), **options)).cases]


@pytest.mark.parametrize(("assertion", "good", "bad"), KINDS)
async def test_each_assertion_can_pass_and_fail(write, assertion, good, bad):
    rest = f"stubs: {{send: {{result: ok}}}}, expect: {{{assertion}}}"
    passing, [failure] = await failures(write, f"input: {good}, {rest}", f"input: {bad}, {rest}")
    assert passing == []
    assert failure.startswith(assertion.split(":")[0] + ":")


async def test_the_other_assertions_can_fail_too(write):
    found = await failures(write, *(f"input: hi, expect: {{{assertion}}}" for assertion in ALWAYS_FAIL))
    assert [failure.split(":")[0] for [failure] in found] == ["max_seconds", "replans", "error"]
    covered = {text.split(":")[0] for text in [*ALWAYS_FAIL, *(kind[0] for kind in KINDS)]}
    assert covered == {field.alias or name for name, field in Expect.model_fields.items()}


async def test_what_cannot_be_checked_does_not_pass(write):
    cases = [
        "input: hi, expect: {max_cost: 1}",
        "input: hi, expect: {forbidden_tools: sned}",
        "input: hi, expect: {judge: It is polite.}",
        "input: hi, expect: {schema: {$ref: '#/$defs/gone'}}",
        "input: hi, history: [{role: tool, content: x}], expect: {contains: wrong}",
    ]
    found = await failures(write, *cases, model=ScriptedModel("right"), judge=ScriptedModel())
    signs = ["no known price", "no agent has a tool 'sned'", "gave no verdict", "leads nowhere", "did not start"]
    assert [sign in failure for [failure], sign in zip(found, signs, strict=True)] == [True] * 5
    [[failure]] = await failures(write, "input: wrong, expect: {contains: wrong}")
    assert failure.startswith("check: it failed")


async def test_a_side_effect_runs_only_with_approval(write, tmp_path):
    found = await failures(
        write,
        "input: send:a, expect: {max_steps: 9}",
        "input: send:a, stubs: {send: {arguments: {to: b}, result: ok}}, expect: {max_steps: 9}",
        "input: send:a, stubs: {send: {result: stubbed}}, expect: {equals: stubbed}",
        "input: look:a, stubs: {look: {error: down}}, expect: {equals: 'Error: down'}",
        "input: look:a, expect: {equals: value of a}",
    )
    assert "neither a stub nor approval" in found[0][0] and "no stub fits" in found[1][0]
    assert found[2:] == [[], [], []] and not (tmp_path / "sent").exists()
    assert await failures(write, "input: send:a, approve: send, expect: {equals: sent}") == [[]]
    assert (tmp_path / "sent").read_text() == "a"


async def test_runs_and_the_report_are_stored_and_no_other_run_is_touched(write, store):
    write(b"photo", "photo.png")
    path = write("""
        - {name: a, tags: [x, y], input: hi, files: photo.png, history: [{role: user, content: before}],
           expect: {equals: hi}}
        - {name: b, tags: y, input: send:a, expect: {equals: sent}}
    """)
    cases = load_cases(path)
    async with Runtime(cases[0].app.agents, store=store, worker=False) as runtime:
        waiting = await runtime.start("echo", "send:a")
        await evaluate(cases, name="nightly", store=store)
        [row] = await runtime.runs(agent="(eval)")
        stored = (await (await runtime.get(row.id)).result()).output
        assert (stored["name"], stored["model"], stored["passed"], stored["total"]) == (
            "nightly",
            "scripted:model",
            1,
            2,
        )
        assert stored["by_tag"] == {"x": {"passed": 1, "total": 1}, "y": {"passed": 1, "total": 2}}
        first, second = [await (await runtime.get(case["run_id"])).result() for case in stored["cases"]]
        assert (first.output, second.status) == ("hi", "cancelled")
        before, asked, _ = await runtime.messages(first.session_id)
        assert (before.content, await runtime.file(first.session_id, asked.files[0].hash)) == ("before", b"photo")
        assert (await waiting.state())["status"] == "queued"


async def test_a_case_passes_only_if_every_repetition_does(write):
    cases, answers = load_cases(write("{name: a, input: hi, expect: {equals: hi}}")), iter(["hi", "ho", "hi"] * 2)
    steady = await evaluate(cases, repeat=3)
    flaky = await evaluate(cases, repeat=3, concurrency=1, model=ScriptedModel(lambda _: next(answers)))
    [case] = flaky.cases
    assert (case.passed, case.rate, case.run_id) == (False, 2 / 3, case.trials[1].run_id)
    assert (flaky.compare(steady).worse, steady.compare(flaky).better) == (["a"], ["a"])
    with pytest.raises(Invalid, match="repeat"):
        await evaluate(cases, repeat=0)


async def test_a_case_has_only_its_own_memories(write):
    write("from callboard import Agent\nagent = Agent('mindful', 'openai:none', memory=True)", "mindful.py")
    found = await failures(
        write,
        "app: mindful.py, input: which tea, user_id: ann, memories: green tea, expect: {contains: green tea}",
        "app: mindful.py, input: which tea, user_id: ann, expect: {not_contains: green tea}",
        model=ScriptedModel(lambda request: request.messages[0].content),
        concurrency=1,
    )
    assert found == [[], []]
