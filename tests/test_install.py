"""A core install, in a clean venv, works outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.skipif(not os.environ.get("CALLBOARD_REQUIRE_ALL"), reason="downloads packages; .ci/run runs it"),
    pytest.mark.timeout(900),
]


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_a_missing_extra_is_named(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, callboard = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/callboard"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
    run(pip, "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), cwd=tmp_path)
    assert "Beijing" in run(callboard, "demo", "--store", "runs.db", cwd=tmp_path).stdout
    for arguments, extra in ((["ui", "runs.db"], "server"), (["runs", "--store", "postgresql:///none"], "postgres")):
        refused = run(callboard, *arguments, cwd=tmp_path, check=False)
        assert refused.returncode and f"[{extra}]" in refused.stderr
