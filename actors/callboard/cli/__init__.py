"""The `callboard` command. Each module here adds its own subcommands to `app`."""

import gc
import importlib
import io
import logging
import pkgutil
import sys

from callboard_protocol.errors import CallboardError

from .common import app, complain, printable


class PrintableLog(logging.Formatter):
    """A tool's traceback can quote what a model wrote."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    # The library leaves its host's collector alone, but this process is ours, and live runs make no garbage cycles.
    gc.set_threshold(50_000)
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(PrintableLog())
    try:
        app()
    except CallboardError as error:
        complain(str(error))
        sys.exit(1)
