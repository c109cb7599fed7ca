"""Giving a SQLite connection sqlite-vec's functions."""

import sqlite3
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ..spec.extras import require

_registering = threading.Lock()


def connect_with_vectors(connect: Callable[[], sqlite3.Connection]) -> sqlite3.Connection:
    extension = Path(require("sqlite_vec", "vectors").loadable_path())
    if hasattr(sqlite3.Connection, "load_extension"):
        connection = connect()
        connection.enable_load_extension(True)
        connection.load_extension(str(extension))
        connection.enable_load_extension(False)
        return connection
    # Python's default build, which pyenv makes, leaves that method out. SQLite's own C interface is still there.
    import ctypes

    library = ctypes.CDLL(getattr(sys.modules["_sqlite3"], "__file__", None))
    entry = ctypes.CDLL(str(next(extension.parent.glob(f"{extension.name}.*")))).sqlite3_vec_init
    with _registering:
        library.sqlite3_auto_extension(entry)
        try:
            return connect()
        finally:
            library.sqlite3_cancel_auto_extension(entry)
