"""Finding case files, and checking every case before any runs."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from callboard_protocol.errors import CallboardError, Invalid, NotFound

from ..spec.agent import gather
from ..spec.apps import contents, load_module
from . import documents
from .cases import App, Case, Spec
from .values import normal

DEFAULT_APP = "app.py"


def load_cases(
    path: str | os.PathLike[str], *, app: str | os.PathLike[str] | None = None, tags: Collection[str] = ()
) -> list[Case]:
    """The cases in a file or under a folder; with `tags`, those that have any of them.

    `app` overrides the Python file that they name. Raises `Invalid` with the file, the case and the cause.
    """
    apps: dict[Path, App] = {}
    cases: dict[str, Case] = {}
    for file in _files(Path(path)):
        for line, fields in written(file):
            name = fields.get("name") if isinstance(fields, dict) else None
            try:
                spec = Spec.model_validate(fields)
                source = Path(app) if app is not None else file.parent / (spec.app or DEFAULT_APP)
                if source not in apps:
                    apps[source] = apps[source.resolve()] = apps.get(source.resolve()) or _load_app(source)
                case = Case(spec, file, line, apps[source], _checked(spec, file, apps[source]))
                if (other := cases.setdefault(normal(spec.name), case)) is not case:
                    raise Invalid(f"the case at {other.path}, line {other.line} has the same name")
            except (ValidationError, CallboardError) as error:
                which = f", case {str(name)!r}" if isinstance(name, str) else ""
                raise Invalid(f"{file}, line {line}{which}: {_cause(error)}") from None
    known = {tag for case in cases.values() for tag in case.spec.tags}
    if unused := sorted(set(tags) - known):
        raise NotFound(f"no case has the tag {unused[0]!r} (there are: {', '.join(sorted(known)) or 'none'})")
    return [case for case in cases.values() if not tags or set(tags) & set(case.spec.tags)]


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise NotFound(f"there is no file or folder {path}")
    found = [path]
    if path.is_dir():
        inside = sorted(file for file in path.rglob("*") if file.is_file())
        found = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    if files := [file for file in found if file.suffix.lower() in documents.SUFFIXES]:
        return files
    raise NotFound(f"there are no cases in {path}: a case file's name ends in {', '.join(documents.SUFFIXES)}")


def written(file: Path) -> Iterator[tuple[int, Any]]:
    """Each case with its line. A document is a case, a list of them, or `cases` beside what they share."""
    found = documents.read(file)
    if not found:
        raise Invalid(f"{file}: it holds no cases")
    for document in found:
        shared: dict[str, Any] = {}
        line = getattr(document, "line", 1)
        if isinstance(document, dict) and "cases" in document:
            shared, document = document, document.pop("cases")
        if not document:
            raise Invalid(f"{file}, line {line}: it holds no cases")
        for fields in document if isinstance(document, list) else [document]:
            yield getattr(fields, "line", line), _merged(shared, fields) if isinstance(fields, dict) else fields


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    fields = shared | own
    for key in ("expect", "stubs"):
        if isinstance(shared.get(key), dict) and isinstance(own.get(key), dict):
            fields[key] = shared[key] | own[key]
    if "tags" in shared and "tags" in own:
        both = (shared["tags"], own["tags"])
        fields["tags"] = [tag for tags in both for tag in (tags if isinstance(tags, list) else [tags])]
    return fields


def _load_app(path: Path) -> App:
    module = load_module(path)
    names = vars(module)
    functions = {name: value for name, value in names.items() if callable(value)}
    return App(*contents(module), functions, names.get("judge_model"))


def _checked(spec: Spec, file: Path, app: App) -> str:
    """Check what a case refers to, and give its agent's name."""
    for name in spec.expect.function:
        if name not in app.functions:
            raise NotFound(f"expect.function: the app has no function {name!r}")
    for name in spec.files:
        if not (file.parent / name).is_file():
            raise NotFound(f"files: there is no file {file.parent / name}")
    agents = gather(app.agents)
    if spec.agent is None and len(app.agents) == 1:
        return app.agents[0].name
    if spec.agent is None or spec.agent not in agents:
        raise NotFound(f"agent: name one of {', '.join(agents)}" + (f", not {spec.agent!r}" if spec.agent else ""))
    return spec.agent


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    causes = []
    for fault in error.errors()[:5]:
        where = ".".join(str(part + 1 if isinstance(part, int) else part) for part in fault["loc"])
        causes.append(f"{where}{': ' * bool(where)}{fault['msg'].removeprefix('Value error, ')}")
    return "; ".join(causes)
