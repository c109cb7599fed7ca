"""examples/evals, as it stands and after the changes that it is there to catch."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from callboard.evals import Report, assert_passes, load_cases

EXAMPLES = Path(__file__).parents[2] / "examples" / "evals"


def callboard(folder, *arguments):
    command = [sys.executable, "-m", "callboard", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    return callboard(folder, "eval", EXAMPLES, "--json", "report.json"), folder


def test_the_examples_pass_offline_and_say_that_they_are_scripted(baseline):
    done, _ = baseline
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 of 30 cases passed" in done.stdout and "The models are scripted" in done.stdout


@pytest.mark.parametrize(
    ("file", "old", "new", "tags", "cause"),
    [
        ("app.py", "Never give a discount.", "Be generous.", {"single-turn"}, "not_contains:"),
        ("app.py", "tools=[price, stock,", "tools=[price,", {"multi-tool"}, "no agent has a tool 'stock'"),
        ("shop_scripts.py", "[*steps, answer]", '[*steps, steps[0] | {"id": "x"}, answer]', {"replanning"}, "max_dup"),
    ],
    ids=["prompt", "dropped tool", "duplicate call"],
)
def test_a_change_is_caught_under_its_tag(baseline, tmp_path, file, old, new, tags, cause):
    changed = Path(shutil.copytree(EXAMPLES, tmp_path / "evals", ignore=shutil.ignore_patterns("__pycache__")))
    (changed / file).write_text((changed / file).read_text("utf-8").replace(old, new), "utf-8")
    good = baseline[1] / "report.json"
    done = callboard(tmp_path, "eval", changed, "--baseline", good, "--json", "report.json")
    before, report = (Report.model_validate_json(path.read_bytes()) for path in (good, tmp_path / "report.json"))
    assert done.returncode == 1 and cause in done.stdout and "Worse: " in done.stdout
    assert {tag for tag, tally in report.by_tag.items() if tally.passed < tally.total} == tags
    assert (report.definition != before.definition) == (file == "app.py")
    assert f"callboard trace {next(case.run_id for case in report.cases if not case.passed)}" in done.stdout


def test_known_failures_are_no_regression_and_output_stays_text(write, tmp_path):
    write('{name: "[red]<a>&\\e[2J", tags: "[/b]\\0", input: "\\x01\\e[2J\\uffff", expect: {matches: "\\x02"}}')
    first = callboard(tmp_path, "eval", ".", "--junit", "out.xml")
    assert first.returncode == 1 and "\x1b" not in first.stdout and "[/b]\\x00" in first.stdout
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert suite.find("testcase").get("name") == "[red]<a>&\\x1b[2J"
    assert suite.find("testcase/failure").get("message").startswith("matches: /\\x02/")
    again = callboard(tmp_path, "eval", ".", "--baseline", first.stdout.split()[-1].rstrip("."))
    assert again.returncode == 0 and "0 better, 0 worse" in again.stdout


def test_a_stored_run_is_replayed_forked_and_saved_from_the_command_line(write, tmp_path):
    write("{name: a, input: send:ann@corp.test, stubs: {send: {result: ok}}, expect: {equals: ok}}")
    callboard(tmp_path, "eval", ".", "--json", "report.json")
    run_id = Report.model_validate_json((tmp_path / "report.json").read_bytes()).cases[0].run_id
    assert "No difference" in callboard(tmp_path, "replay", run_id).stdout
    stopped = callboard(tmp_path, "fork", run_id, "--at", 1)
    assert stopped.returncode == 1 and "neither a stub nor approval" in stopped.stderr
    assert callboard(tmp_path, "fork", run_id, "--at", 1, "--stub", "send=a=b").stdout == "a=b\n"
    assert callboard(tmp_path, "save-case", run_id, "cases.yaml").returncode == 0
    assert load_cases(tmp_path)[1].spec.input == "send:person1@example.com"
    app = tmp_path / "app.py"
    app.write_text(app.read_text().replace("Send a letter.", "Post a card."))
    changed = callboard(tmp_path, "replay", run_id)
    assert changed.returncode == 1 and "description of send\n" in changed.stdout
    assert "-Send a letter.\n+Post a card." in changed.stdout
    assert not (tmp_path / "sent").exists()


def test_check_fails_on_a_warning_only_when_strict(write, tmp_path):
    lenient, strict = (callboard(tmp_path, "check", "app.py", *options) for options in ([], ["--strict"]))
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "tokens in every request" in lenient.stdout and "warning undeclared_idempotency" in lenient.stdout


def test_cases_run_from_pytest(write):
    good, bad = load_cases(
        write("[{name: a, input: a, expect: {equals: a}}, {name: b, input: a, expect: {equals: b}}]")
    )
    assert_passes(good)
    with pytest.raises(AssertionError, match="line 1, case 'b':\nequals:"):
        assert_passes(bad)
