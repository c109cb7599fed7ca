"""Loading a user's app.py."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from callboard_protocol.errors import Invalid, NotFound

from .agent import Agent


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


def contents(module: ModuleType) -> tuple[list[Agent[Any]], dict[str, Any]]:
    """A file's module-level agents, and the `Runtime` keywords in its `runtime_options` dict, if it has one."""
    names, path = vars(module), module.__file__
    agents = list({id(value): value for value in names.values() if isinstance(value, Agent)}.values())
    if not agents:
        raise Invalid(f"{path} defines no Agent at module level; add one, such as agent = Agent('name', model=...)")
    options = names.get("runtime_options", {})
    if not isinstance(options, dict):
        raise Invalid(f"runtime_options in {path} must be a dict of keywords for Runtime")
    return agents, dict(options)
