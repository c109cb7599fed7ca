"""What the subcommands share."""

import contextlib
import inspect
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from callboard_protocol.errors import Invalid, NotFound

from ..runtime import Runtime
from ..spec.agent import Agent
from ..spec.apps import contents, load_module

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


def load_app(path: Path) -> tuple[list[Agent[Any]], dict[str, Any]]:
    """A file's module-level agents, and the `Runtime` keywords in its `runtime_options` dict, if it has one."""
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the command's own result
        agents, options = contents(load_module(path))
    allowed = [name for name in inspect.signature(Runtime).parameters if name not in ("agents", "store")]
    if options.keys() - allowed:
        raise Invalid(f"runtime_options in {path} may have only these keys: {', '.join(allowed)}")
    return agents, options


def existing(store: str) -> str:
    if "://" not in store and not os.path.exists(os.path.expanduser(store)):
        raise NotFound(f"there is no store {store}; name one with --store")
    return store


def reader(store: str) -> Runtime:
    """A runtime that drives nothing, on a store that must already exist."""
    return Runtime(store=existing(store), worker=False)
