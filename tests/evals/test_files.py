import json

import pytest

from callboard import Invalid, NotFound
from callboard.evals import evaluate, load_cases

YAML = "# notes\ncases:\n\n  - name: 问候\n    input: |\n      مرحبا\n      привет\n"
YAML += "    expect:\n      equals: |\n        مرحبا\n        привет\n"
LINE = json.dumps({"name": "问候", "input": "a\u2028b", "expect": {"equals": "a\u2028b"}}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML.encode()),
        ("a.YML", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", YAML.encode("utf-16")),
        ("a.yaml", f"---\n---\n{YAML}...\n".encode()),
        ("a.jsonl", LINE.encode()),
        ("a.jsonl", f"\r\n  \r\n{LINE}\r\n\r\n".encode("utf-8-sig")),
    ],
)
async def test_files_work_as_people_save_them(write, tmp_path, name, content):
    write(content, name)
    write(b"\0\5", "._a.yaml")
    assert [(case.name, case.failures) for case in (await evaluate(load_cases(tmp_path))).cases] == [("问候", [])]


def test_shared_keys_anchors_and_tags(write):
    path = write("""
        tags: all
        expect: {max_steps: 1, contains: a}
        cases:
          - &first {name: 1.10, tags: [no], input: a, context: {n: 1.5, on: yes, day: 2024-01-02},
                    expect: {contains: b}}
          - {<<: *first, name: second, tags: other}
    """)
    first, second = (case.spec for case in load_cases(path))
    assert (first.name, first.tags, first.expect.max_steps, first.expect.contains) == ("1.10", ["all", "no"], 1, ["b"])
    assert second.context == {"n": 1.5, "on": "yes", "day": "2024-01-02"}
    assert [case.spec.name for case in load_cases(path, tags=["other"])] == ["second"]
    with pytest.raises(NotFound, match="no case has the tag 'othre'"):
        load_cases(path, tags=["othre"])


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("expect: {contians: a}", "expect: unknown key 'contians'; did you mean 'contains'"),
        ("expcet: {contains: a}", "did you mean 'expect'"),
        ("expect: {calls: {tool: look, argumnets: {}}}", "did you mean 'arguments'"),
        ("expect: {schema: {properties: {a: {tpye: string}}}}", "did you mean 'type'"),
        ("tags: a", "expect: Field required"),
        ("expect: {}", "asserts nothing"),
        ("expect: {contains: []}", "at least 1 item"),
        ("expect: {contains: ''}", "it is empty"),
        ("expect:\n    contains: #1", "'contains' has no value"),
        ("expect: {matches: '('}", "no regular expression"),
        ("expect: {schema: {type: text}}", "no JSON Schema"),
        ("expect: {max_steps: many}", "max_steps: Input should be a valid integer"),
        ("expect: {max_steps: true}", "max_steps: Input should be a valid integer"),
        ("expect: {check: no}", "valid boolean"),
        ("expect: {function: gone}", "no function 'gone'"),
        ("expect: {equals: a}\n  agent: gone", "name one of echo"),
        ("expect: {equals: a}\n  app: gone.py", "no Python file"),
        ("expect: {equals: a}\n  files: gone.png", "no file"),
        ("expect: {equals: a}\n  stubs: {send: ok}", "stubs.send.1: it should be a mapping"),
        ("expect: {equals: a}\n  stubs: {send: {}}", "either 'result' or 'error'"),
        ("expect: {equals: a}\n- {name: mine, input: b, expect: {equals: b}}", "line 2 has the same name"),
        ("expect:\n    contains: a\n    contains: b", "the key 'contains' is there twice"),
    ],
)
def test_a_mistake_names_the_file_the_case_and_the_cause(write, rest, cause):
    path = write(f"- {{name: fine, input: a, expect: {{equals: a}}}}\n- name: mine\n  input: a\n  {rest}\n")
    with pytest.raises(Invalid) as raised:
        load_cases(path)
    assert all(part in str(raised.value) for part in (str(path), "line ", "'mine'", cause))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", "", "no cases"),
        ("a.yaml", "cases: []", "no cases"),
        ("a.yaml", "just words", "should be a mapping"),
        ("a.yaml", "a: 1\n\tb: 2", "line 2 is not valid YAML"),
        ("a.yaml", "name: !!python/object/apply:print [a]", "tags are not read"),
        ("a.yaml", BOMB, "aliases add more than"),
        ("a.yaml", "&a [*a]", "names no anchor"),
        ("a.yaml", "[" * 100_000, "nest"),
        ("a.yaml", "[" * 99 + "]" * 99, "nested more than"),
        ("a.yaml", "name: café".encode("latin-1"), "UTF-8"),
        ("a.jsonl", LINE.encode("utf-16"), "UTF-8"),
        ("a.jsonl", LINE + "\n\n" + LINE[:-1], "line 3 is not one JSON object"),
        ("a.jsonl", '{"name": "a", "name": "b"}', "'name' is there twice"),
        ("a.jsonl", '{"input": NaN}', "NaN is not JSON"),
        ("a.jsonl", "[" * 100_000, "line 1"),
    ],
    ids=range(15),
)
def test_an_unreadable_file_is_named_with_the_cause(write, name, content, cause):
    with pytest.raises(Invalid, match=f"{name}.*{cause}"):
        load_cases(write(content, name))


def test_no_cases_is_an_error(write, tmp_path):
    for path in (tmp_path, tmp_path / "gone", write("[]", "cases.json")):
        with pytest.raises(NotFound):
            load_cases(path)
