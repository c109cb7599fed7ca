"""From a case file's bytes to plain data, refusing whatever could be misread.

YAML is built from the parser's events, because its own loaders keep the last of two equal keys, read `no` as
false and `1.10` as 1.1, and expand aliases without a bound.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from callboard_protocol.codec import MAX_DEPTH, plain
from callboard_protocol.errors import Invalid

from .values import Bare

SUFFIXES = (".yaml", ".yml", ".jsonl")
MAX_BYTES = 64 * 2**20
MAX_ALIASED = 5_000_000
"""Characters that a file's aliases may add to it."""

TYPED = re.compile(r"(true|false|null|~|-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?(e[-+]?[0-9]{1,3})?)\Z", re.I | re.A)
"""The only unquoted YAML that can be anything but text."""


class Located(dict[str, Any]):
    """A mapping that knows the line on which it begins."""

    line = 0


def read(path: Path) -> list[Any]:
    """A file's YAML documents, or its JSON lines."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Invalid(f"it is larger than {MAX_BYTES} bytes; split it")
        if path.suffix.lower() == ".jsonl":
            return list(_json_lines(path.read_text(encoding="utf-8-sig")))
        return list(_Yaml(path.read_bytes()).documents())
    except UnicodeDecodeError as error:
        raise Invalid(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (Invalid, OSError) as error:
        raise Invalid(f"{path}: {error}") from None


def _json_lines(text: str) -> Iterator[Any]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                value = json.loads(line, object_pairs_hook=_unique, parse_constant=_not_json)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise Invalid(f"line {number} is not one JSON object: {cause}") from None
            if not isinstance(value, Located):
                raise Invalid(f"line {number} is not one JSON object")
            value.line = number
            yield value


def _unique(pairs: list[tuple[str, Any]]) -> Located:
    mapping = Located()
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is there twice")
        mapping[key] = value
    return mapping


def _not_json(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


class _Yaml:
    def __init__(self, data: bytes) -> None:
        import yaml

        self._yaml = yaml
        self._events = yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._open: list[Located] = []
        self._size = self._aliased = 0

    def documents(self) -> Iterator[Any]:
        try:
            for event in self._events:
                if isinstance(event, self._yaml.NodeEvent) and (document := self._node(event, 0)) is not None:
                    yield document
        except self._yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else "?"
            raise Invalid(f"line {line} is not valid YAML: {error.problem} {error.context or ''}".strip()) from None
        except self._yaml.YAMLError as error:
            raise Invalid(f"it is not text that YAML allows ({str(error).splitlines()[0]}); save it as UTF-8") from None

    def _node(self, event: Any, depth: int) -> Any:
        yaml, line, before = self._yaml, event.start_mark.line + 1, self._size
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, line)
        if event.tag is not None:
            raise Invalid(f"line {line} has the tag {event.tag}, and tags are not read; put text in quotes")
        if depth > MAX_DEPTH:
            raise Invalid(f"line {line} is nested more than {MAX_DEPTH} deep")
        self._size += 1 + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, depth + 1) for item in self._items()]
        else:
            value = self._mapping(line, depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), self._yaml.CollectionEndEvent):
            yield event

    def _mapping(self, line: int, depth: int) -> Located:
        mapping = Located()
        mapping.line = line
        self._open.append(mapping)
        for event in self._items():
            key, where = self._node(event, depth + 1), f"line {event.start_mark.line + 1}"
            if not isinstance(key, str):
                raise Invalid(f"{where} has a key that is not text; put text with braces in quotes")
            if key in mapping:
                case = next((f" in case {outer['name']!r}" for outer in self._open if "name" in outer), "")
                raise Invalid(f"{where}: the key {key!r} is there twice{case}")
            mapping[str(key)] = self._node(next(self._events), depth + 1)
        merged = self._open.pop().pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise Invalid(f"line {line}: << merges only mappings")
            mapping |= {key: value for key, value in other.items() if key not in mapping}
        return mapping

    def _alias(self, anchor: str, line: int) -> Any:
        if anchor not in self._anchors:
            raise Invalid(f"line {line}: *{anchor} names no anchor that ends before it; put text with * in quotes")
        value, size = self._anchors[anchor]
        self._size += size
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            raise Invalid(f"line {line}: the aliases add more than {MAX_ALIASED} characters to the file")
        return value


def _unquoted(text: str) -> str | None:
    if not TYPED.match(text):
        return text or None
    bare = Bare(text)
    bare.value = None if text == "~" else plain(json.loads(text.lower()))
    return bare
