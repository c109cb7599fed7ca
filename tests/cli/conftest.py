import json
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from callboard.cli import main

PRELUDE = """\
import asyncio
from pathlib import Path
from callboard import *
from callboard.testing import ScriptedModel, call

def echo(request):
    return request.messages[-1].content

"""


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "CALLBOARD_STORE", "CALLBOARD_API_KEY", "MODEL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command, in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["callboard", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Ran(ending.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def write_app():
    return lambda source: Path("app.py").write_text(PRELUDE + textwrap.dedent(source))
