"""Memory: what is known of a user across sessions, and within one."""

from .actor import MemoryActor
from .client import Memories

__all__ = ["Memories", "MemoryActor"]
