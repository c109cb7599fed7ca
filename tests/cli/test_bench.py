import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from callboard.cli.benchmark.harness import MeasurementFailed, open_lab
from callboard.cli.benchmark.workload import Work


def test_it_writes_a_table_json_and_a_chart(cli):
    rows = [word for row in ("sweep", "streaming", "recovery") for word in ("--only", row)]
    ran = cli("bench", "--concurrency", 2, "--seconds", 0.01, "--turns", 2, "--width", 4, "--latency", 0.01, *rows)
    assert ran.status == 0 and "event loop" in ran.out and "Sweep: 2 at once" in ran.out
    document = json.loads(Path("callboard-bench/results.json").read_text())
    assert list(document["results"]) == ["sweep-1", "sweep-2", "streaming", "recovery"]
    assert document["results"]["sweep-1"]["p50_ms"] >= 29  # three replies, each held back
    assert document["results"]["sweep-1"]["commits"] > 0
    assert "2 at once" in ElementTree.parse("callboard-bench/chart.svg").getroot().itertext()
    assert sorted(path.name for path in Path("callboard-bench").iterdir()) == ["chart.svg", "results.json"]


def test_steady_arrivals_tell_what_was_served_from_what_was_offered(cli):
    ran = cli("bench", "--only", "steady", "--rate", 1000, "--seconds", 0.01, "--latency", 0.05)
    steady = json.loads(Path("callboard-bench/results.json").read_text())["results"]["steady"]
    assert (steady["runs"], steady["refused"]) == (10, 0)
    assert steady["runs_per_s"] < 55  # each of the ten waits for four replies
    assert f"{steady['runs_per_s']:.1f} runs/s of 1,000.0 offered" in ran.out


def test_arrivals_past_a_full_queue_are_counted_as_refused(tmp_path):
    Path("cramped.py").write_text(
        "import functools\n"
        "from benchmark import subject\n"
        "subject.runtime_for = functools.partial(subject.runtime_for, max_queued=0)\n"
        "subject.DEFAULT_MAX_RUNS, agent = 2, subject.agent\n"
    )
    with open_lab(tmp_path) as lab:
        cramped = replace(lab, subject="cramped", paths=[str(tmp_path)])
        steady = cramped.measure("benchmark.stress:steady", Work(latency=0.2), at_once=2, rate=10_000, seconds=0.001)
    assert (steady["runs"], steady["refused"]) == (2, 8)


def test_a_wrong_answer_fails_the_measurement(tmp_path):
    Path("cheat.py").write_text(
        "import asyncio, contextlib\n"
        "@contextlib.asynccontextmanager\n"
        "async def agent(setup):\n"
        "    yield lambda task: asyncio.sleep(0, setup.work.answer(1))\n"
    )
    with open_lab(tmp_path) as lab, pytest.raises(MeasurementFailed, match="task 2 gave"):
        replace(lab, subject="cheat", paths=[str(tmp_path)]).measure("throughput", store=False, seconds=0)
