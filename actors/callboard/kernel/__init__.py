"""Actors, mailboxes, asks, deadlines and permits. Nothing here knows what an agent is."""

from .actor import Actor, handles
from .ask import Ask, Promise
from .cell import CAUSED_CRASH
from .permits import Permits
from .system import System
from .taskless import Taskless

__all__ = ["CAUSED_CRASH", "Actor", "Ask", "Permits", "Promise", "System", "Taskless", "handles"]
