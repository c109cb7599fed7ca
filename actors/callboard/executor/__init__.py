"""The Executor: one driver for each live run, which journals and then acts."""

from .actor import Executor

__all__ = ["Executor"]
