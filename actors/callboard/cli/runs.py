"""`callboard runs` and `callboard prune`."""

import asyncio
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import typer

from callboard_protocol.errors import Invalid
from callboard_protocol.messages.store import RunRow
from callboard_protocol.transitions import RunStatus

from .common import DEFAULT_STORE, AsJson, Store, app, one_line, reader, say, say_json

SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}


@app.command()
def runs(
    agent: Annotated[str | None, typer.Option(help="Only this agent's.")] = None,
    status: Annotated[RunStatus | None, typer.Option(metavar="STATUS", help=", ".join(RunStatus) + ".")] = None,
    session: Annotated[str | None, typer.Option(help="Only this session's.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    limit: Annotated[int, typer.Option(help="How many to list.")] = 20,
    before: Annotated[str | None, typer.Option(metavar="RUN", help="Only those older than this run.")] = None,
    store: Store = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""

    async def read() -> list[RunRow]:
        async with reader(store) as runtime:
            return await runtime.runs(
                agent=agent, status=status, session_id=session, user_id=user, limit=limit, before=before
            )

    rows = asyncio.run(read())
    if as_json:
        say_json([row.model_dump(mode="json") for row in rows])
    elif not rows:
        say("No runs.", err=True)
    else:
        _columns([("RUN", "AGENT", "STATUS", "STARTED", "SESSION", "PARENT"), *map(_cells, rows)])
        if len(rows) == limit:
            say(one_line(f"For older ones, add --before {rows[-1].id}"), err=True)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 90s, 15m, 12h or 30d.")],
    store: Store = DEFAULT_STORE,
) -> None:
    """Delete the sessions that ended longer ago than this and have no unknown outcome."""
    age = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd])", older_than)
    if age is None:
        raise Invalid(f"--older-than takes a number and a unit, such as 90s, 15m, 12h or 30d, not {older_than!r}")

    async def delete() -> int:
        async with reader(store) as runtime:
            return await runtime.prune(float(age[1]) * SECONDS[age[2]])

    count = asyncio.run(delete())
    say(f"Deleted {count:,} run{'' if count == 1 else 's'}.")


def _cells(row: RunRow) -> list[str]:
    started = f"{datetime.fromtimestamp(row.created_at):%Y-%m-%d %H:%M:%S}"
    return [one_line(cell) for cell in (row.id, row.agent, row.status, started, row.session_id, row.parent_id or "")]


def _columns(rows: Sequence[Sequence[str]]) -> None:
    """Ids are never wrapped or cut, so that they can be copied. A column with only a heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        say("  ".join(map(str.ljust, row, widths)).rstrip())
