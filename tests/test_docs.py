"""The manual's samples run, its links lead somewhere, and its tables agree with the code."""

import ast
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import callboard
from callboard_protocol.events import FACTS
from callboard_protocol.transitions import TRANSITIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, marker="python"):
    return re.findall(rf"^```{marker}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
async def test_a_pages_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sample", module := types.ModuleType("sample"))
    for sample in samples(page):
        running = eval(compile(sample, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(running):
            await running


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_has_every_transition_and_event():
    page = (ROOT / "docs/architecture.md").read_text()
    moves = [(scope, start, ", ".join(ends)) for scope, table in TRANSITIONS.items() for start, ends in table.items()]
    assert re.findall(r"^\| (run|step|loop) \| (\w+) \| (.*) \|$", page, re.M) == [move for move in moves if move[2]]
    assert [tag for tag in FACTS if f"`{tag}`" not in page] == []


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in callboard.__all__ if f"`{name}`" not in page] == []
