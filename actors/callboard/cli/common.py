"""What the subcommands share."""

import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from callboard_protocol.errors import Invalid, NotFound

from ..runtime import Runtime
from ..spec.agent import Agent

app = typer.Typer(
    help="Run LLM agents durably.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

DEFAULT_STORE = "runs.db"
Store = Annotated[str, typer.Option(envvar="CALLBOARD_STORE", help="A SQLite file or a postgresql:// URL.")]
AppFile = Annotated[Path, typer.Argument(metavar="APP.PY", help="A Python file with module-level agents.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for a program to read.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `callboard runs` lists it.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text from a user, model or tool, with whatever could steer a terminal spelt out."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def say(text: str = "", *, err: bool = False, **style: Any) -> None:
    """Print text as text. The style is used only on a terminal."""
    text = printable(text)
    typer.echo(typer.style(text, **style) if style and not os.environ.get("NO_COLOR") else text, err=err)


def say_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def complain(message: str) -> None:
    print(f"callboard: {one_line(message)}", file=sys.stderr)


def load_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise NotFound(f"there is no Python file {path}; give the path of one that defines an Agent")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules.setdefault(spec.name, module)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        place = f"{path}, line {lines[-1]}," if lines else path
        raise Invalid(f"{place} raised {type(error).__name__}: {error}; fix it so that it can be imported") from error
    return module


def load_app(path: Path) -> tuple[list[Agent[Any]], dict[str, Any]]:
    """A file's module-level agents, and the `Runtime` keywords in its `runtime_options` dict, if it has one."""
    names = vars(load_module(path))
    agents = list({id(value): value for value in names.values() if isinstance(value, Agent)}.values())
    if not agents:
        raise Invalid(f"{path} defines no Agent at module level; add one, such as agent = Agent('name', model=...)")
    options = names.get("runtime_options", {})
    allowed = [name for name in inspect.signature(Runtime).parameters if name not in ("agents", "store")]
    if not isinstance(options, dict) or options.keys() - allowed:
        raise Invalid(f"runtime_options in {path} must be a dict with keys among: {', '.join(allowed)}")
    return agents, dict(options)


def existing(store: str) -> str:
    if "://" not in store and not os.path.exists(os.path.expanduser(store)):
        raise NotFound(f"there is no store {store}; name one with --store")
    return store


def reader(store: str) -> Runtime:
    """A runtime that drives nothing, on a store that must already exist."""
    return Runtime(store=existing(store), worker=False)
