"""The State store: the journal and its indexes, with many runs' writes sharing one commit."""

from .actor import StateStore

__all__ = ["StateStore"]
