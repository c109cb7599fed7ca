"""The Planner: plan v1, and each next version after a setback."""

from .actor import Planner

__all__ = ["Planner"]
