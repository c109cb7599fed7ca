"""Which runtimes on a SQLite file are alive. Each holds a file lock, which the OS releases however it dies."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

# A younger file may belong to a runtime that has made it and is about to lock it.
LEFTOVER_AGE = 60.0


class OwnerLocks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def hold(self, owner: str) -> Iterator[None]:
        from filelock import FileLock

        self._folder.mkdir(mode=0o700, exist_ok=True)
        for leftover in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if leftover.stat().st_mtime < time.time() - LEFTOVER_AGE:
                    self.is_held(leftover.name)
        with FileLock(self._folder / owner, mode=0o600, thread_local=False):
            yield
        (self._folder / owner).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return [file.name for file in self._folder.iterdir()]

    def is_held(self, owner: str) -> bool:
        """Also clears away a dead owner's file."""
        from filelock import FileLock, Timeout

        try:
            with FileLock(self._folder / owner, mode=0o600, blocking=False):
                pass
        except Timeout:
            return True
        (self._folder / owner).unlink(missing_ok=True)
        return False
