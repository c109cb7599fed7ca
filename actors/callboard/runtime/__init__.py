"""What users hold: the `Runtime`, a `Run` and its `Result`."""

from .blocking import BlockingRuntime
from .result import Result
from .run import Run
from .runtime import Runtime

__all__ = ["BlockingRuntime", "Result", "Run", "Runtime"]
