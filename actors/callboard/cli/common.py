"""What the subcommands share."""

import importlib.util
import re
import sys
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

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text from a user, model or tool, with whatever could steer a terminal spelt out."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def complain(message: str) -> None:
    print(f"callboard: {' '.join(printable(message).split())}", file=sys.stderr)


def load_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise NotFound(f"there is no Python file {path}; give the path of one that defines an Agent")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def load_app(path: Path) -> tuple[list[Agent[Any]], dict[str, Any]]:
    """A file's module-level agents, and the `Runtime` keywords in its `runtime_options` dict, if it has one."""
    names = vars(load_module(path))
    agents = list({id(value): value for value in names.values() if isinstance(value, Agent)}.values())
    if not agents:
        raise Invalid(f"{path} defines no Agent at module level; add one, such as agent = Agent('name', model=...)")
    return agents, dict(names.get("runtime_options", {}))


def reader(store: str) -> Runtime:
    """A runtime that drives nothing, on a store that must already exist."""
    if "://" not in store and not Path(store).expanduser().exists():
        raise NotFound(f"there is no store {store}; name one with --store")
    return Runtime(store=store, worker=False)
