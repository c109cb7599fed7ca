"""Putting other people's actors, in this process or another, in a runtime's cast."""

from .child import serve_stdio
from .local import Local, Wrapper
from .observers import Cursors
from .process import Subprocess
from .standin import StandIn

__all__ = ["Cursors", "Local", "StandIn", "Subprocess", "Wrapper", "serve_stdio"]
