import shlex
from pathlib import Path

import pytest

REFUNDS = """
    @tool(approval=True)
    def refund(amount: int):
        with open("ledger", "a") as ledger:
            ledger.write(str(amount))
        return "refunded"
    agent = Agent("a", ScriptedModel(call("refund", amount=120), echo), tools=[refund])
"""


def offered(ran, name):
    """The arguments of a command that the output tells the user to paste."""
    return next(shlex.split(line)[1:] for line in ran.err.splitlines() if line.startswith(f"  callboard {name} "))


@pytest.fixture
def held(cli, write_app):
    write_app(REFUNDS)
    ran = cli("run", "app.py", "go", "--run-id", "r", "--json")
    assert (ran.status, ran.json["status"]) == (3, "paused")
    return ran.json["pending"][0]["id"]


@pytest.mark.parametrize("run_id", ["r", "-it's $(here)"])
def test_the_offered_command_approves_and_finishes_the_run(cli, write_app, run_id):
    write_app(REFUNDS)
    ran = cli("run", "app.py", "go", f"--run-id={run_id}", "--store", "my runs.db")
    assert ran.status == 3 and not Path("ledger").exists()
    for _ in range(2):
        assert cli(*offered(ran, "approve"))[:2] == (0, "refunded\n")
    assert Path("ledger").read_text() == "120"


def test_a_decision_waits_for_a_worker_and_the_first_one_wins(cli, held):
    assert offered(cli("trace", "r"), "approve") == ["approve", "r", held]
    assert cli("approve", "r", held, "--by", "ann").out == "Stored. r is queued.\n"
    refused = cli("reject", "r", held)
    assert refused.status == 1 and "already approved" in refused.err
    assert cli("resume", "r", "--app", "app.py").out == "refunded\n"
    assert "refund is approved by ann" in cli("trace", "r").out


def test_the_model_reads_a_rejection(cli, held):
    assert "too much" in cli("reject", "r", held, "--reason", "too much", "--app", "app.py").out
    assert not Path("ledger").exists()


def test_a_deferred_call_is_resolved(cli, write_app):
    write_app("""
        def export():
            return Deferred()
        agent = Agent("a", ScriptedModel(call("export"), echo), tools=[export])
    """)
    for value, flags, seen in [('{"n": 1}', ["--parse-json"], '{"n":1}'), ("jam", ["--failed"], "Error: jam")]:
        command = offered(cli("run", "app.py", "go"), "resolve")
        assert cli(*(value if word == "RESULT" else word for word in command), *flags).out == f"{seen}\n"


def test_unknown_names_are_refused_and_change_nothing(cli, held, write_app):
    write_app('agent = Agent("other")')
    for arguments in (["approve", "r", "x"], ["cancel", "x"], ["approve", "r", held, "--app", "app.py"]):
        ran = cli(*arguments)
        assert (ran.status, ran.err.count("\n")) == (1, 1)
    assert cli("runs", "--json").json[0]["status"] == "paused"


def test_prune_deletes_only_what_has_ended_and_is_old_enough(cli, held):
    assert cli("prune", "--older-than", "0s").out == "Deleted 0 runs.\n"
    assert cli("cancel", "r").out == "Stored. r is cancelled.\n"
    assert cli("prune", "--older-than", "1m").out == "Deleted 0 runs.\n"
    assert cli("prune", "--older-than", "0s").out == "Deleted 1 run.\n"
    assert cli("runs", "--json").json == []


def test_resume_retries_a_failure_and_raises_a_limit(cli, write_app):
    write_app('agent = Agent("a", ScriptedModel(ModelError("down")))')
    assert cli("run", "app.py", "go", "--run-id", "failed").status == 1
    write_app('agent = Agent("a", ScriptedModel("fine"), max_tokens=1)')
    assert cli("resume", "failed", "--app", "app.py").out == "fine\n"
    assert cli(*offered(cli("run", "app.py", "go"), "resume"), "--max-tokens", 100_000).out == "fine\n"
