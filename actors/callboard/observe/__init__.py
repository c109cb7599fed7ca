"""What reads the journal to report on it: traces, logs and statistics."""

from .logs import JsonLogs
from .otel import OpenTelemetry
from .redact import Redact, redacted

__all__ = ["JsonLogs", "OpenTelemetry", "Redact", "redacted"]
