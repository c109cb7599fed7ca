"""The Tool registry: exists, validate, authorise, inject context, run, normalise."""

from .actor import ToolRegistry

__all__ = ["ToolRegistry"]
