import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ECHO = 'agent = Agent("echo", ScriptedModel(echo))\n'
HOSTILE = "[red]x[/red] :smile: \x1b[2J\x1b]0;title\x07 \x9b \u202e\rend"


def spawn(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", "callboard", *arguments], text=True, **pipes | options)


def test_standard_output_holds_the_answer_alone(cli, write_app):
    write_app("""
        print("loading")
        def shout(text: str):
            print("working")
            return text.upper()
        agent = Agent("a", ScriptedModel(call("shout", text="hi"), echo), tools=[shout])
    """)
    ran = cli("run", "app.py", "go")
    assert (ran.status, ran.out) == (0, "HI\n")
    assert ran.err.count('calling shout {"text":"hi"}') == ran.err.count("shout gave: HI") == 1
    assert cli("run", "app.py", "go", "--json").json["output"] == "HI"


def test_sessions_carry_history_and_runs_can_be_filtered_and_paged(cli, write_app):
    write_app('agent = Agent("a", ScriptedModel(lambda request: str(len(request.messages))))')
    answers = [cli("run", "app.py", "go", "--session", "s", "--run-id", name).out for name in ("r1", "r2", "r1")]
    assert answers == ["1\n", "3\n", "1\n"]
    cli("run", "app.py", "go", "--user", "ann", "--run-id", "r3")

    def ids(*filters):
        return [row["id"] for row in cli("runs", "--json", *filters).json]

    assert (ids(), ids("--session", "s"), ids("--user", "ann")) == (["r3", "r2", "r1"], ["r2", "r1"], ["r3"])
    assert (ids("--before", "r3", "--limit", 1), ids("--status", "failed")) == (["r2"], [])
    assert cli("runs").out.splitlines()[1].split()[:3] == ["r3", "a", "completed"]


def test_an_agent_is_chosen_by_name(cli, write_app):
    write_app(ECHO + 'other = Agent("other", ScriptedModel("from other"))')
    assert cli("run", "app.py", "go", "--agent", "other").out == "from other\n"


@pytest.mark.parametrize(
    ("source", "arguments", "advice"),
    [
        (ECHO, "run missing.py go", "there is no Python file missing.py"),
        ("", "run app.py go", "defines no Agent"),
        ("{}['key']", "run app.py go", "app.py, line 9, raised KeyError"),
        ("def (", "run app.py go", "SyntaxError"),
        ("raise SystemExit(0)", "run app.py go", "SystemExit"),
        (ECHO + "b = Agent('b')", "run app.py go", "choose one with --agent: echo, b"),
        (ECHO, "run app.py go --agent b", "no agent 'b'"),
        (ECHO + "runtime_options = {'store': 'x'}", "run app.py go", "may have only these keys"),
        (ECHO, "run app.py go --store nowhere/runs.db", "cannot open the store"),
        (ECHO, "run app.py go --store app.py", "not a Callboard store"),
        ("a = Agent('a', 'openai:gpt-5')", "run app.py go", "set OPENAI_API_KEY"),
        ("", "demo --model openai:gpt-5", "set OPENAI_API_KEY"),
        ("", "demo --model gpt-5", "'prefix:name'"),
        ("", "demo --base-url http://127.0.0.1:1/v1", "needs --model"),
        ("", "runs", "there is no store runs.db"),
        ("", "trace r", "there is no store runs.db"),
        (ECHO, "resume r --app app.py", "there is no store runs.db"),
        ("", "prune --older-than 30", "a number and a unit"),
        ("", "resolve r c { --parse-json", "RESULT is not JSON"),
        ("", "bench --only speed", "--only takes durable"),
        ("", "bench --out app.py", "choose another folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_store(cli, write_app, source, arguments, advice):
    write_app(source)
    ran = cli(*arguments.split())
    assert (ran.status, ran.out, ran.err.count("\n")) == (1, "", 1)
    assert advice in ran.err
    assert not Path("runs.db").exists()


def test_a_failed_run_exits_with_its_cause(cli, write_app):
    write_app('agent = Agent("a", ScriptedModel(ModelError("no credit", code="quota")))')
    ran = cli("run", "app.py", "go", "--json")
    assert (ran.status, ran.json["status"], ran.json["error"]["code"]) == (1, "failed", "quota")
    assert "no credit" in ran.err and ran.err.count("\n") == 1


def test_text_stays_text_everywhere(cli, write_app):
    write_app(f"""
        def fail(text: str):
            raise ValueError(text)
        calls = [call("fail", text={HOSTILE!r}), call({HOSTILE!r})]
        agent = Agent({HOSTILE!r}, ScriptedModel(calls, {HOSTILE!r}), tools=[fail])
    """)
    with spawn("run", "app.py", "-", "--run-id", "r", "--session", HOSTILE) as process:
        screens = ["".join(process.communicate(HOSTILE))]
    assert "ValueError: [red]" in screens[0]
    for arguments in (["runs"], ["trace", "r"], ["trace", "r", "--full"], ["trace", "r", "--json"], ["trace", HOSTILE]):
        screens.append("".join(cli(*arguments)[1:]))
    for screen in screens:
        assert "[red]x[/red] :smile:" in screen
        assert not set(screen) & set("\x1b\x07\x9b\u202e\r")


def test_a_terminal_without_unicode_gets_an_answer():
    with spawn("demo", env=os.environ | {"PYTHONIOENCODING": "latin-1"}, encoding="latin-1") as process:
        assert "22\\u201330 °C" in process.communicate()[0]
    assert process.returncode == 0


def test_a_closed_pipe_ends_it_quietly(cli, write_app):
    write_app(ECHO)
    cli("run", "app.py", "go", "--run-id", "r")
    for arguments in (["trace", "r"], ["runs", "--json"], ["run", "app.py", "go", "--json"]):
        with spawn(*arguments) as process:
            process.stdout.close()
            assert process.stderr.read() == ""


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_leaves_a_run_that_goes_on_without_a_second_effect(cli, write_app, presses):
    write_app("""
        async def pay():
            with open("ledger", "a") as ledger:
                ledger.write("paid")
            print("paying", flush=True)
            while not Path("go").exists():
                await asyncio.sleep(0.01)
            return "receipt"
        agent = Agent("a", ScriptedModel(call("pay"), echo), tools=[pay])
    """)
    with spawn("run", "app.py", "go", "--run-id", "r") as process:
        next(line for line in process.stderr if "paying" in line)
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if "callboard resume r --app app.py" in line)
        if presses == 2:
            process.send_signal(signal.SIGINT)
        else:
            Path("go").touch()
        assert process.wait(15) in (130, -signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert ("receipt" if presses == 1 else "unknown") in cli("resume", "r", "--app", "app.py").out
    assert Path("ledger").read_text() == "paid"
