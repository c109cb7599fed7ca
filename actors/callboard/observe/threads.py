"""Exporting off the event loop, since a full pipe or a slow collector must not hold up a run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..spec import usercode


async def in_thread(function: Callable[..., None], *arguments: Any) -> None:
    _, error = await usercode.in_thread(partial(function, *arguments))
    if error is not None:
        raise error
