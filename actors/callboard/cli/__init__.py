"""The `callboard` command. Each module here adds its own subcommands to `app`."""

import importlib
import pkgutil
import sys

from callboard_protocol.errors import CallboardError

from .common import app, complain


def main() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    try:
        app()
    except CallboardError as error:
        complain(str(error))
        sys.exit(1)
