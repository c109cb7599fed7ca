"""Generated ids."""

import os
import time


def new_id(kind: str) -> str:
    """Unguessable, and in time order, so that an index of them grows at its end."""
    return f"{kind}_{time.time_ns() // 1_000_000:011x}{os.urandom(8).hex()}"
