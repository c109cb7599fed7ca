"""The Supervisor: admission, ownership, limits and the actors' lifetimes."""

from .actor import Supervisor
from .dispatch import run_tool
from .feed import Feed

__all__ = ["Feed", "Supervisor", "run_tool"]
