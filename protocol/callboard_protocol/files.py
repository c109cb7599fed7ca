"""Separating files from the input or result that they came in."""

from typing import Any

from .chat import File, FileRef
from .errors import Invalid

MAX_FILE_BYTES = 64 * 2**20
"""For all the files of one input or result together."""


def take_files(value: Any) -> tuple[Any, tuple[File, ...]]:
    """Split bytes, a `File`, or a list with files in it, into what remains (or None) and the files."""
    if isinstance(value, bytes | bytearray | memoryview):
        value = File(data=bytes(value))
    parts = value if type(value) in (list, tuple) else [value]
    files = tuple(part for part in parts if type(part) is File)
    if not files:
        return value, ()
    if (size := sum(len(file.data) for file in files)) > MAX_FILE_BYTES:
        raise Invalid(f"files of {size} bytes are over the limit of {MAX_FILE_BYTES}")
    rest = [part for part in parts if type(part) is not File]
    if all(isinstance(part, str) for part in rest):
        return "\n".join(rest) or None, files
    return rest[0] if len(rest) == 1 else rest, files


def describe(file: FileRef) -> str:
    return f"[file {file.name or file.hash[:8]}: {file.media_type}, {file.size} bytes]"
