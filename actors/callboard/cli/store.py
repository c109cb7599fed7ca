"""`callboard store`."""

import asyncio
from typing import Annotated

import typer

from .common import app, existing, say

store_app = typer.Typer(help="Look after a store.", no_args_is_help=True)
app.add_typer(store_app, name="store")


@store_app.command()
def copy(
    source: Annotated[str, typer.Argument(help="A SQLite file that no runtime has open.")],
    target: Annotated[str, typer.Argument(envvar="CALLBOARD_STORE", help="The postgresql:// URL of an empty store.")],
) -> None:
    """Copy a whole SQLite store to PostgreSQL, all or nothing. Unfinished runs go on there."""
    from ..store.copying import copy_store

    counts = asyncio.run(copy_store(existing(source), target))
    say(f"Copied {counts['runs']} runs, {counts['memories']} memories and {counts['budgets']} budgets.")
