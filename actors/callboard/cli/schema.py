"""`callboard schema`."""

import json

from .common import app


@app.command()
def schema() -> None:
    """Print the message protocol as one JSON Schema."""
    from callboard_protocol.schema import schema

    print(json.dumps(schema(), indent=1))
