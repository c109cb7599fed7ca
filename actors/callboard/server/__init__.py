"""The HTTP API and the viewer, as an ASGI app."""

from ..spec.extras import require

require("sse_starlette", "server")

from .access import Caller, bearer  # noqa: E402
from .app import create_app  # noqa: E402

__all__ = ["Caller", "bearer", "create_app"]
