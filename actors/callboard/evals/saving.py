"""Turning a stored run into a case."""

import json
import mimetypes
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from callboard_protocol import events as ev
from callboard_protocol.chat import ChatMessage, parse_arguments
from callboard_protocol.codec import as_text, dumps
from callboard_protocol.errors import Conflict, Invalid
from callboard_protocol.state import Family

from ..observe.redact import Redact, redacted
from ..runtime import Runtime
from . import documents
from .assertions import calls_of, duplicates, was_made
from .journals import Journal, folded, memories_in, read_earlier, read_family, session_of
from .loading import written
from .scrubbing import Scrubber

_BUILT_IN = ("read_result", "remember", "recall", "forget")


async def save_case(
    runtime: Runtime,
    run_id: str,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    tags: list[str] | None = None,
    app: str | os.PathLike[str] | None = None,
    redact: bool | Redact = True,
) -> dict[str, Any]:
    """Add a case to a file that expects what a run did. Every tool gets a stub with its recorded results.

    Secrets and personal data are replaced unless `redact` is false. A function is applied as well.
    """
    path = Path(path)
    if path.suffix.lower() not in documents.SUFFIXES:
        raise Invalid(f"a case file's name ends in {', '.join(documents.SUFFIXES)}, and {path} does not")
    journals = await read_family(runtime.engine, (await runtime.get(run_id)).id)
    family = folded(journals)
    start = family.root.start
    if family.root.status not in ("completed", "failed") or not family.root.plans:
        raise Conflict(f"run {start.run_id} is {family.root.status}; only an agent's run that has ended makes a case")
    if start.files and redact:
        raise Invalid("the run's input has files, which cannot be redacted; to save them as they are, use --no-redact")
    session = session_of(await read_earlier(runtime.engine, start))
    recalled = (briefing.recalled for briefing in family.root.briefings.values())
    content = {
        "input": "" if start.input is None else start.input,
        "context": start.context,
        "history": [_message(message) for message in session.messages],
        "memories": [memory["text"] for text in recalled for memory in memories_in(text)],
        "stubs": _stubs(family, journals),
        "expect": _expectations(family),
    }
    title = f"{start.agent} {start.run_id}"
    if callable(redact):
        content, title = _scrubbed(content, partial(redacted, redact=redact)), redact(title)
    if redact:
        scrubber = Scrubber()
        _scrubbed(content, scrubber.learn)
        content, title = _scrubbed(content, scrubber.value), scrubber.value(title)
    files = {file.hash + (mimetypes.guess_extension(file.media_type) or ""): file.hash for file in start.files}
    fields = {
        "name": name or title,
        "tags": tags,
        "app": app and Path(os.path.relpath(app, path.parent)).as_posix(),
        "agent": start.agent,
        "user_id": "user" if redact and start.user_id else start.user_id,
        "files": list(files),
    }
    case = {key: value for key, value in (fields | content).items() if value not in (None, [], {}) or key == "input"}
    _append(path, case)
    for file_name, hash in files.items():
        (path.parent / file_name).write_bytes(await runtime.file(start.session_id, hash))
    return case


def _message(message: ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": parse_arguments(call.arguments) or {}}}
            for call in message.calls
        ]
    return fields | ({"tool_call_id": message.call_id} if message.call_id else {})


def _stubs(family: Family, journals: list[Journal]) -> dict[str, list[dict[str, Any]]]:
    facts = (line.fact for journal in journals for line in journal)
    results = {fact.call_id: fact for fact in facts if isinstance(fact, ev.ToolResult)}
    stubs: dict[str, list[dict[str, Any]]] = {}
    for call in calls_of(family):
        if (result := results.get(call.id)) is None:  # a repeat that was dropped before it ran
            continue
        built_in = call.child or result.handoff or (call.idempotent and call.name in _BUILT_IN)
        if (was_made(call) or call.hold) and not built_in:
            answer = (
                {"result": result.output} if result.status == "ok" else {"error": as_text(result.output) or "error"}
            )
            stubs.setdefault(call.name, []).append({"arguments": call.arguments} | answer)
    for answers in stubs.values():
        if len(answers) == 1:  # a model that words its one call differently still gets the result
            del answers[0]["arguments"]
    return stubs


def _expectations(family: Family) -> dict[str, Any]:
    run, calls = family.root, calls_of(family)
    assert run.end is not None
    expect: dict[str, Any] = {"equals": run.end.output}
    if run.end.error is not None:
        expect = {"status": "failed", "error": run.end.error.code}
    if run.end.check is not None:
        expect["check"] = run.end.check.passed
    made = {dumps([call.name, call.arguments]): call for call in calls if was_made(call)}
    if made:
        expect["calls"] = [{"tool": call.name, "arguments": call.arguments} for call in made.values()]
    return expect | {"max_duplicates": len(duplicates(calls)), "max_steps": run.model_calls}


def _scrubbed(content: dict[str, Any], scrub: Callable[[Any], Any]) -> dict[str, Any]:
    """Data is redacted, and the case's own keys and its tools' names are not."""

    def within(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
        return fields | {key: scrub(fields[key]) for key in keys if key in fields}

    content = within(content, "input", "context", "memories")
    content["history"] = [within(message, "content", "tool_calls", "tool_call_id") for message in content["history"]]
    content["stubs"] = {
        tool: [within(stub, "arguments", "result", "error") for stub in stubs]
        for tool, stubs in content["stubs"].items()
    }
    expect = content["expect"] = within(content["expect"], "equals")
    if "calls" in expect:
        expect["calls"] = [within(call, "arguments") for call in expect["calls"]]
    return content


def _append(path: Path, case: dict[str, Any]) -> None:
    import yaml

    old = path.read_bytes() if path.exists() else b""
    if old.strip() and any(isinstance(one, dict) and one.get("name") == case["name"] for _, one in written(path)):
        raise Conflict(f"{path} already has a case {case['name']!r}; give another name")
    if b"\0" in old:
        raise Invalid(f"{path} is not UTF-8, so nothing can be added to it; save it as UTF-8")
    if path.suffix.lower() == ".jsonl":
        text = json.dumps(case, ensure_ascii=False) + "\n"
    else:

        class Dumper(yaml.SafeDumper):
            def ignore_aliases(self, data: Any) -> bool:
                return True

        # Text that the reader would take for a number, such as 1e3, must be quoted too.
        Dumper.add_implicit_resolver("tag:yaml.org,2002:float", documents.TYPED, None)
        text = yaml.dump(case, Dumper=Dumper, explicit_start=True, allow_unicode=True, sort_keys=False, width=120)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write((b"\n" if old and not old.endswith(b"\n") else b"") + text.encode())
