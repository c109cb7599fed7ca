"""The Tool registry: exists, validate, authorise, inject context, run, normalise."""

from .actor import ToolRegistry, Toolset

__all__ = ["ToolRegistry", "Toolset"]
