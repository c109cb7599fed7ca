"""The store's tables. `journal` is the record; `runs` and `unknowns` are indexes written in the same commit."""

FORMAT_VERSION = 1

UNFINISHED = "status IN ('queued', 'running', 'paused')"
WAITING = "status = 'queued' AND owner IS NULL AND parent_id IS NULL"

TABLES = (
    """CREATE TABLE runs (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        agent TEXT NOT NULL,
        session_id TEXT NOT NULL,
        user_id TEXT,
        parent_id TEXT,
        root_id TEXT NOT NULL,
        status TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        event_version INTEGER NOT NULL,
        owner TEXT,
        epoch BIGINT NOT NULL,
        due DOUBLE PRECISION,
        crashed INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX runs_by_session ON runs (session_id, position)",
    "CREATE INDEX runs_by_user ON runs (user_id, position) WHERE user_id IS NOT NULL",
    "CREATE INDEX runs_by_status ON runs (status, position) WHERE status <> 'completed'",
    "CREATE INDEX runs_owned ON runs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX runs_due ON runs (due, agent, event_version) WHERE due IS NOT NULL",
    f"CREATE INDEX runs_waiting ON runs (status, owner, parent_id) WHERE {WAITING}",
    """CREATE TABLE journal (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        run_id TEXT NOT NULL,
        seq BIGINT NOT NULL,
        writer TEXT NOT NULL,
        events TEXT NOT NULL,
        UNIQUE (run_id, seq)
    )""",
    """CREATE TABLE inbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        root_id TEXT NOT NULL,
        run_id TEXT NOT NULL,
        command TEXT NOT NULL
    )""",
    "CREATE INDEX inbox_by_root ON inbox (root_id)",
    """CREATE TABLE unknowns (
        session_id TEXT NOT NULL,
        run_id TEXT NOT NULL,
        call_id TEXT NOT NULL,
        tool TEXT NOT NULL,
        PRIMARY KEY (session_id, run_id, call_id)
    )""",
    """CREATE TABLE blobs (
        session_id TEXT NOT NULL,
        hash TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (session_id, hash)
    )""",
    """CREATE TABLE budgets (
        name TEXT PRIMARY KEY,
        max_tokens BIGINT,
        max_cost DOUBLE PRECISION,
        tokens BIGINT NOT NULL DEFAULT 0,
        cost DOUBLE PRECISION NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE reservations (
        root_id TEXT NOT NULL,
        key TEXT NOT NULL,
        budget TEXT NOT NULL,
        tokens BIGINT NOT NULL,
        cost DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (root_id, key)
    )""",
    "CREATE TABLE budget_waiters (budget TEXT NOT NULL, root_id TEXT NOT NULL, PRIMARY KEY (budget, root_id))",
    # `text` is a JSON string, which can hold NUL on any database.
    """CREATE TABLE memories (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        shelf TEXT NOT NULL,
        id TEXT NOT NULL,
        user_id TEXT,
        session_id TEXT,
        kind TEXT NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        space TEXT,
        text TEXT NOT NULL,
        terms TEXT NOT NULL,
        vector FLOAT_BLOB,
        UNIQUE (shelf, id)
    )""",
    "CREATE INDEX memories_by_age ON memories (shelf, position, space)",
    "CREATE INDEX memories_by_kind ON memories (shelf, kind, position)",
    "CREATE INDEX memories_by_user ON memories (user_id) WHERE user_id IS NOT NULL",
    "CREATE INDEX memories_by_session ON memories (session_id) WHERE session_id IS NOT NULL",
)

SQLITE_ONLY = (
    "CREATE VIRTUAL TABLE memory_index USING fts5"
    " (terms, content=memories, content_rowid=position, detail=none, columnsize=0, tokenize=ascii)",
    # A lookup visits every segment of the index, so they are kept few.
    "INSERT INTO memory_index (memory_index, rank) VALUES ('automerge', 2), ('crisismerge', 3), ('pgsz', 1000)",
    """CREATE TRIGGER memory_added AFTER INSERT ON memories BEGIN
        INSERT INTO memory_index (rowid, terms) VALUES (new.position, new.terms);
    END""",
    # The index only marks an entry as deleted, so a scrub must know whether to rewrite it.
    "CREATE TABLE unscrubbed (mark INTEGER PRIMARY KEY)",
    """CREATE TRIGGER memory_dropped AFTER DELETE ON memories BEGIN
        INSERT INTO memory_index (memory_index, rowid, terms) VALUES ('delete', old.position, old.terms);
        INSERT OR IGNORE INTO unscrubbed VALUES (1);
    END""",
)
