"""What an eval found: as data, in the store, as JUnit XML, and against a baseline."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

from pydantic import BaseModel, ValidationError

from callboard_protocol import events as ev
from callboard_protocol.chat import Usage
from callboard_protocol.codec import clean
from callboard_protocol.errors import Invalid, NotFound
from callboard_protocol.ids import new_id
from callboard_protocol.transitions import RunStatus

from ..runtime import Runtime
from ..runtime.starting import creation
from .cases import Case

RECORDER = "(eval)"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Trial(BaseModel):
    """One repetition of a case. It has no `run_id` if its start was refused."""

    run_id: str | None = None
    failures: list[str]
    seconds: float = 0
    usage: Usage = Usage()


class CaseResult(BaseModel):
    """`run_id` and `failures` are those of the first repetition that failed, if any did."""

    name: str
    tags: list[str]
    passed: bool
    run_id: str | None
    failures: list[str]
    file: str
    line: int
    trials: list[Trial]

    @classmethod
    def of(cls, case: Case, trials: list[Trial]) -> Self:
        telling = next((trial for trial in trials if trial.failures), trials[0])
        return cls(
            name=case.spec.name,
            tags=list(dict.fromkeys(case.spec.tags)),
            passed=not telling.failures,
            run_id=telling.run_id,
            failures=telling.failures,
            file=clean(str(case.path)),
            line=case.line,
            trials=trials,
        )

    @property
    def rate(self) -> float:
        return sum(not trial.failures for trial in self.trials) / max(len(self.trials), 1)


class Tally(BaseModel):
    passed: int = 0
    total: int = 0


class Comparison(BaseModel):
    """Cases by name. `worse` has those that pass less often than before, and new ones that fail."""

    better: list[str]
    worse: list[str]
    added: list[str]
    absent: list[str]


class Report(BaseModel):
    """`definition` is a hash of the agents' prompts, tools, plans and output types. `run_id` is its own."""

    name: str
    model: str
    definition: str
    passed: int
    total: int
    by_tag: dict[str, Tally]
    cases: list[CaseResult]
    scripted: bool
    seconds: float
    run_id: str | None = None

    @classmethod
    def of(cls, cases: Sequence[CaseResult], **fields: Any) -> Self:
        by_tag: dict[str, Tally] = {}
        for case in cases:
            for tag in case.tags:
                tally = by_tag.setdefault(tag, Tally())
                tally.passed += case.passed
                tally.total += 1
        passed = sum(case.passed for case in cases)
        return cls(passed=passed, total=len(cases), by_tag=dict(sorted(by_tag.items())), cases=list(cases), **fields)

    def compare(self, baseline: "Report") -> Comparison:
        before, now = ({case.name: case.rate for case in report.cases} for report in (baseline, self))
        return Comparison(
            better=[name for name, rate in now.items() if rate > before.get(name, 1)],
            worse=[name for name, rate in now.items() if rate < before.get(name, 1)],
            added=[name for name in now if name not in before],
            absent=[name for name in before if name not in now],
        )

    def junit(self) -> bytes:
        root = ElementTree.Element("testsuites")
        failed = self.total - self.passed
        suite = _add(root, "testsuite", name=self.name, tests=self.total, failures=failed, time=f"{self.seconds:.3f}")
        _add_properties(suite, [("model", self.model), ("definition", self.definition), ("scripted", self.scripted)])
        for case in self.cases:
            seconds = f"{sum(trial.seconds for trial in case.trials):.3f}"
            where = {"classname": Path(case.file).stem, "file": case.file, "line": case.line}
            test = _add(suite, "testcase", name=case.name, time=seconds, **where)
            _add_properties(test, [("run_id", case.run_id), *(("tag", tag) for tag in case.tags)])
            if not case.passed:
                failure = _add(test, "failure", message=case.failures[0])
                failure.text = _xml("\n".join([*case.failures, f"run: {case.run_id}"]))
        ElementTree.indent(root)
        document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
        return document


def _xml(value: object) -> str:
    """XML 1.0 cannot hold most control characters, even escaped."""
    return _NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {key: _xml(value) for key, value in attributes.items()})


def _add_properties(parent: ElementTree.Element, properties: list[tuple[str, object]]) -> None:
    holder = _add(parent, "properties")
    for name, value in properties:
        _add(holder, "property", name=name, value=value)


async def record(runtime: Runtime, report: Report) -> Report:
    """A report is stored as the output of a run that has already completed."""
    first = ev.RunStart(
        run_id=new_id("run"), session_id=new_id("ses"), agent=RECORDER, input=report.name, rehearsal=True
    )
    report = report.model_copy(update={"run_id": first.run_id})
    facts = [
        ev.Transition(scope="run", previous="queued", status="running"),
        ev.Transition(scope="run", previous="running", status="completed"),
        ev.RunEnd(status=RunStatus.COMPLETED, output=report.model_dump(mode="json")),
    ]
    await runtime.engine.store(creation(first, [(None, fact) for fact in facts], take=False, room=0))
    return report


async def read_report(source: str, store: str) -> Report:
    """A report from a JSON file, or from the store by its id."""
    try:
        if Path(source).is_file():
            return Report.model_validate_json(Path(source).read_text(encoding="utf-8-sig"))
        async with Runtime(store=store, worker=False) as runtime:
            return Report.model_validate((await (await runtime.get(source)).result()).output)
    except NotFound:
        raise NotFound(f"the baseline {source} is neither a file nor an eval in the store") from None
    except (ValidationError, UnicodeDecodeError):
        raise Invalid(f"the baseline {source} is not an eval's report; write one with --json") from None
