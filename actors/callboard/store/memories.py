"""Memories, and finding them by keyword and by meaning.

A memory sits on a shelf: a user's, or that of one user in one session. Every statement names its shelves, and
each indexed term is a hash of a shelf and a word. So a search never reads another user's part of the index, and
no text of a query reaches the index's query language.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from callboard_protocol.codec import digest, dumps, loads
from callboard_protocol.errors import Conflict, NotFound
from callboard_protocol.messages import memory_store as msg
from callboard_protocol.messages.memory import Forget, Memory, Scope

from .database import Job, Sql, over

MAX_WORDS = 64
POSTINGS = 1_200
"""How many index entries a search reads, shared among its words. Of a common word, it reads the latest."""
CANDIDATES = 60
PREFERENCE_CHARS = 4_000
DROPPED_PER_COMMIT = 2_000

MATCHING = "SELECT rowid AS position FROM memory_index WHERE memory_index MATCH batch.query ORDER BY rowid DESC"
DISTANCE = "vec_distance_cosine(vector, ?)"
_COLUMNS = "position, id, text, kind, session_id, updated_at"

Found = dict[int, Any]
"""Rows by position, best first."""


def put(message: msg.PutMemory, now: float) -> Job[Memory]:
    request, scope = message.request, message.request.scope
    shelves = yield from _shelves(scope)
    replaced = yield Sql(
        f"DELETE FROM memories WHERE shelf IN ({_marks(shelves)}) AND id = ? RETURNING kind, session_id",
        (*shelves, message.id),
    )
    if request.existing and not replaced:
        raise NotFound(f"there is no memory {request.id!r}")
    old_kind, old_session = replaced[0] if replaced else ("fact", None)
    kind: Any = request.kind or old_kind
    session_id = old_session if request.existing else None if request.long_term else scope.session_id
    shelf = _shelf(scope.user_id, session_id)
    terms = " ".join(_terms(shelf, [f":{kind}", *message.words]))
    vector = (message.vector.space, array("f", message.vector.data)) if message.vector else (None, None)
    yield Sql(
        "INSERT INTO memories (shelf, id, user_id, session_id, kind, updated_at, text, terms, space, vector)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (shelf, message.id, scope.user_id, session_id, kind, now, dumps(request.text), terms, *vector),
    )
    return Memory(id=message.id, text=request.text, kind=kind, long_term=session_id is None, updated_at=now)


def drop(message: Forget) -> Job[int]:
    """Delete some of the memories that match. Without an id, repeat until it returns 0."""
    scope = message.scope
    if message.id is not None:
        shelves = yield from _shelves(scope)
        return (yield from drop_where(f"shelf IN ({_marks(shelves)}) AND id = ?", *shelves, message.id))
    given = {f"{name} = ?": value for name, value in scope if value is not None}
    return (yield from drop_where(" AND ".join(given), *given.values()))


def drop_where(where: str, *values: object) -> Job[int]:
    chosen = f"SELECT position FROM memories WHERE {where} LIMIT {DROPPED_PER_COMMIT}"
    return len((yield Sql(f"DELETE FROM memories WHERE position IN ({chosen}) RETURNING 1", values)))


def unembedded(message: msg.ReadUnembedded) -> Job[tuple[tuple[int, str], ...]]:
    shelves = yield from _shelves(message.scope)
    rows = yield Sql(
        f"SELECT position, text FROM memories WHERE shelf IN ({_marks(shelves)}) AND coalesce(space, '') <> ? LIMIT ?",
        (*shelves, message.space, message.limit),
    )
    return tuple((position, loads(text)) for position, text in rows)


def put_vectors(message: msg.PutVectors) -> Job[None]:
    for position, vector in message.vectors:
        values = vector.space, array("f", vector.data), position
        yield Sql("UPDATE memories SET space = ?, vector = ? WHERE position = ?", values)


def find(message: msg.FindMemories) -> Job[tuple[Memory, ...]]:
    request = message.request
    kinds = list(dict.fromkeys(request.kinds))
    stocked = yield over(
        "shelf text",
        [(shelf,) for shelf in (yield from _shelves(request.scope))],
        "SELECT shelf FROM batch WHERE EXISTS (SELECT 1 FROM memories WHERE memories.shelf = batch.shelf)",
    )
    if not (shelves := [shelf for (shelf,) in stocked]):
        return ()
    if request.query:
        found = yield from _by_words(shelves, kinds, message.words, request.limit)
    else:
        found = yield from _latest(shelves, kinds, request.limit)
    if message.vector is not None:
        found = _fused((yield from _by_meaning(shelves, kinds, message.vector, request.limit)), found)
    chosen = dict(list(found.items())[: request.limit])
    if request.preferences:
        room = PREFERENCE_CHARS
        for position, row in (yield from _latest(shelves, ["preference"], request.preferences)).items():
            if len(row[2]) <= room:
                chosen[position], room = row, room - len(row[2])
    return tuple(
        Memory(id=row[1], text=loads(row[2]), kind=row[3], long_term=row[4] is None, updated_at=row[5])
        for row in chosen.values()
    )


def _latest(shelves: list[str], kinds: Sequence[str], limit: int) -> Job[Found]:
    rows = []
    for shelf in shelves:
        for kind in kinds or [""]:
            where, values = ("shelf = ? AND kind = ?", (shelf, kind)) if kind else ("shelf = ?", (shelf,))
            query = f"SELECT {_COLUMNS} FROM memories WHERE {where} ORDER BY position DESC LIMIT ?"
            rows += yield Sql(query, (*values, limit))
    return {row[0]: row for row in sorted(rows, key=lambda row: -row[0])[:limit]}


def _by_words(shelves: list[str], kinds: Sequence[str], words: Sequence[str], limit: int) -> Job[Found]:
    """Rare words weigh most, and a long memory a little less than a short one with the same words."""
    if len(words) > MAX_WORDS:  # a long task says what it wants at its start or at its end
        words = [*words[: MAX_WORDS // 2], *words[-MAX_WORDS // 2 :]]
    depth, count = max(POSTINGS // (len(words) * len(shelves) or 1), limit), max(CANDIDATES, limit)
    terms = {shelf: _terms(shelf, words) for shelf in shelves}
    postings: dict[str, list[int]] = {}
    together: set[int] = set()
    for shelf in shelves:
        of_kind = f" AND ({' OR '.join(_terms(shelf, [f':{kind}' for kind in kinds]))})" if kinds else ""
        lists = yield from _postings(terms[shelf], of_kind, depth)
        postings |= lists
        # Older memories of common words are reached through their having several. Sparsest words first.
        common = sorted((term for term in lists if len(lists[term]) == depth), key=lambda term: min(lists[term]))
        groups = {" AND ".join(common[:size]) for size in (2, 3, 5) if len(common) > 1}
        together.update(*(yield from _postings(groups, of_kind, limit)).values())
    weights: dict[str, float] = {}
    for spellings in zip(*terms.values(), strict=True):
        frequency = sum(len(postings.get(term, ())) for term in spellings)
        weights |= dict.fromkeys(spellings, math.log(1 + POSTINGS / max(frequency, 1)))
    rough: dict[int, float] = {}
    for term, positions in postings.items():
        for position in positions:
            rough[position] = rough.get(position, 0) + weights[term]
    candidates = together.union(sorted(rough, key=lambda position: -rough[position])[:count])
    rows = yield over(
        "wanted bigint",
        [(position,) for position in candidates],
        f"SELECT {_COLUMNS}, terms FROM batch CROSS JOIN memories"
        f" WHERE position = wanted AND shelf IN ({_marks(shelves)})",
        *shelves,
    )

    def score(row: Any) -> tuple[float, int]:
        held = row[6].split()
        return sum(weights[term] for term in sorted(weights.keys() & held)) / (10 + len(held)) ** 0.2, row[0]

    return {row[0]: row for row in sorted(rows, key=score, reverse=True)}


def _postings(queries: Iterable[str], condition: str, depth: int) -> Job[dict[str, list[int]]]:
    rows = yield over(
        "name text, query text",
        [(query, query + condition) for query in queries],
        f"SELECT name, (SELECT group_concat(CAST(position AS text), ' ') FROM ({MATCHING} LIMIT ?) hits) FROM batch",
        depth,
    )
    return {name: list(map(int, hits.split())) for name, hits in rows if hits}


def _by_meaning(shelves: list[str], kinds: Sequence[str], vector: msg.Vector, limit: int) -> Job[Found]:
    of_kind = f"AND kind IN ({_marks(kinds)})" if kinds else ""
    rows = yield Sql(
        f"SELECT {_COLUMNS} FROM memories WHERE shelf IN ({_marks(shelves)}) AND space = ? {of_kind}"
        f" ORDER BY {DISTANCE} LIMIT ?",
        (*shelves, vector.space, *kinds, array("f", vector.data), max(limit, CANDIDATES)),
    )
    return {row[0]: row for row in rows}


def _fused(*rankings: Found) -> Found:
    """Reciprocal rank fusion, since the two kinds of score cannot be compared."""
    scores: dict[int, float] = {}
    rows: Found = {}
    for ranking in rankings:
        rows |= ranking
        for rank, position in enumerate(ranking):
            scores[position] = scores.get(position, 0) + 1 / (rank + 2)
    return {position: rows[position] for position in sorted(scores, key=lambda position: -scores[position])}


def _shelves(scope: Scope) -> Job[list[str]]:
    shelves = [] if scope.user_id is None else [_shelf(scope.user_id, None)]
    if scope.session_id is not None:
        users = yield Sql("SELECT user_id FROM runs WHERE session_id = ? LIMIT 1", (scope.session_id,))
        if users and users[0][0] != scope.user_id:
            message = f"session {scope.session_id!r} belongs to another user; pass the user_id that its runs have"
            raise Conflict(message, code="foreign_session")
        shelves.append(_shelf(scope.user_id, scope.session_id))
    return shelves


def _shelf(user_id: str | None, session_id: str | None) -> str:
    return digest(dumps([user_id, session_id]))


def _terms(shelf: str, words: Iterable[str]) -> list[str]:
    return [blake2b((shelf + word).encode(), digest_size=7).hexdigest() for word in words]


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))
