"""Importing what only an extra installs."""

import importlib
from types import ModuleType

from callboard_protocol.errors import CallboardError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CallboardError(
            f"this needs {error.name}, from Callboard's {extra!r} extra: "
            f"run pip install '.[{extra}]' in Callboard's folder, or pip install 'callboard[{extra}] @ SOURCE'",
            code="missing_extra",
        ) from error
