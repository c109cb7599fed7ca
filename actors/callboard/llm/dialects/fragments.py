"""Puts streamed Chat Completions calls together.

By the protocol, `index` tells calls apart and the id and name come once. Compatible servers number every call
0, leave out indexes or ids, or repeat them on every fragment, so all of the evidence is weighed.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from .reader import decode
from .writer import Json, encode


@dataclass(slots=True)
class Draft:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None

    @property
    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in "}" and _is_json("".join(self.pieces))

    @property
    def arguments(self) -> str:
        text, pieces = "".join(self.pieces), self.pieces
        if len(pieces) > 1 and pieces[-1].startswith(pieces[-2]) and not _is_json(text) and _is_json(pieces[-1]):
            return pieces[-1]  # each fragment repeated all before it
        return text


class Assembler:
    def __init__(self, tools: Container[str]) -> None:
        self.drafts: list[Draft] = []
        self._tools = tools
        self._by_index: dict[Any, Draft] = {}
        self._by_id: dict[str, Draft] = {}

    def add(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), fragment.get("id") or "", function.get("name") or ""
        piece = function.get("arguments")
        if type(piece) is not str:
            piece = "" if piece is None else encode(piece).decode()

        draft = self._continued(index, call_id, name, piece)
        if draft is not None and piece.lstrip().startswith("{") and draft.is_whole:
            if call_id and call_id == draft.id and piece == draft.arguments:
                piece = ""  # the whole call again, as a summary
            elif not name and draft.pieces == ["{}"]:
                draft.pieces.clear()  # a placeholder
            else:
                name, draft = name or draft.name, None
        if draft is None:
            draft = Draft()
            self.drafts.append(draft)

        self._by_index[index] = draft
        if call_id and not draft.id:
            draft.id = call_id
            self._by_id[call_id] = draft
        if name and name != draft.name:
            draft.name = name if name in self._tools else draft.name + name
        if piece:
            draft.pieces.append(piece)
        draft.extra = fragment.get("extra_content") or draft.extra

    def _continued(self, index: Any, call_id: str, name: str, piece: str) -> Draft | None:
        """The call that a fragment adds to, or None if it begins one."""
        draft = self._by_index.get(index)
        if draft is None:
            if name and index is not None:
                return None
            if call_id:
                return self._by_id.get(call_id)
            draft = self.drafts[-1] if self.drafts else None
        if draft is None:
            return None
        if call_id and draft.id and call_id != draft.id:
            if call_id in self._by_id:
                return self._by_id[call_id]
            # A few servers make up an id for every fragment.
            goes_on = piece and (not name or (draft.pieces and not piece.lstrip().startswith("{")))
            return draft if goes_on and not draft.is_whole else None
        if name and draft.name and name != draft.name and (draft.pieces or draft.name in self._tools):
            return draft if not draft.pieces and draft.name + name in self._tools else None
        return draft


def _is_json(text: str) -> bool:
    try:
        decode(text.encode(errors="replace"))
    except ValueError:
        return False
    return True
