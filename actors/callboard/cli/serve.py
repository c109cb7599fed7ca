"""`callboard serve` and `callboard ui`."""

import asyncio
import contextlib
import html
import json
import os
import pkgutil
import secrets
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from callboard_protocol.errors import Invalid

from ..runtime import Runtime
from ..spec.extras import require
from .common import DEFAULT_STORE, AppFile, Store, app, load_app, reader

if TYPE_CHECKING:
    from starlette.applications import Starlette

LOOPBACK = "127.0.0.1"
TOKEN = "CALLBOARD_TOKEN"
SETTINGS = "CALLBOARD_WORKER_SETTINGS"
SHUTDOWN_GRACE = 5
KEEP_ALIVE = 75
"""Longer than clients and proxies keep an idle connection, so that none is closed as a request sets out."""

Host = Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, put TLS in front.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
Redactor = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="A function of text, applied to all that is shown.")
]


@app.command()
def serve(
    file: AppFile,
    store: Store = DEFAULT_STORE,
    host: Host = LOOPBACK,
    port: Port = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes. Any of them serves any run.")] = 1,
    redact: Redactor = None,
    max_body: Annotated[int | None, typer.Option(min=1, help="Bytes in a request; 4 MiB by default.")] = None,
) -> None:
    """Serve a file's agents over HTTP, with the viewer. The bearer token is CALLBOARD_TOKEN, or a new one."""
    if workers > 1 and store == ":memory:":
        raise Invalid("workers cannot share the store :memory:; give a file or a postgresql:// URL")
    _serve({"file": str(file), "store": store, "redact": redact, "max_body": max_body}, host, port, workers)


@app.command()
def ui(
    store: Annotated[str, typer.Argument(envvar="CALLBOARD_STORE", help="A SQLite file or URL.")] = DEFAULT_STORE,
    run: Annotated[str | None, typer.Option(help="Open this run.")] = None,
    host: Host = LOOPBACK,
    port: Port = 0,
    redact: Redactor = None,
) -> None:
    """Open the viewer on a store. It drives no run, but can decide on held calls."""
    _serve({"store": store, "redact": redact}, host, port, page="" if run is None else f"runs/{quote(run, safe='')}")


def worker() -> "Starlette":
    """What each of several processes serves."""
    os.environ.pop(TOKEN, None)
    return _build(**json.loads(os.environ.pop(SETTINGS)))


def _build(
    token: str, store: str, redact: str | None, file: str | None = None, max_body: int | None = None
) -> "Starlette":
    from ..server import bearer, create_app

    if file is None:
        runtime = reader(store)
    else:
        agents, options = load_app(Path(file))
        options["store"] = store
        runtime = Runtime(agents, **options)
    limits: dict[str, Any] = {} if max_body is None else {"max_body": max_body}
    return create_app(runtime, authenticate=bearer(token), redact=_function(redact) if redact else None, **limits)


def _function(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Invalid(f"cannot load {name!r}: {error}") from None
    if not callable(found):
        raise Invalid(f"{name!r} is not a function; write it as module:function")
    return found


def _serve(settings: dict[str, Any], host: str, port: int, workers: int = 1, page: str | None = None) -> None:
    """With a `page`, a browser is opened on it."""
    uvicorn = require("uvicorn", "server")
    given = os.environ.pop(TOKEN, "")  # so that no process which a tool starts inherits it
    settings["token"] = given or secrets.token_urlsafe(24)
    # Each of these would otherwise fail inside uvicorn, as a traceback.
    served: Any = _build(**settings)
    asyncio.run(_try_store(settings["store"]))
    port = _try_port(host, port)
    if workers > 1:
        os.environ[SETTINGS] = json.dumps(settings)
        served = f"{__name__}:worker"
    reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    # The token goes in the fragment, which browsers send to no server.
    link = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}/#/{page or ''}"
    keyed = f"{link}?token={quote(settings['token'], safe='')}"
    notice = f"Callboard is at {link} (the token is {TOKEN})" if given else f"Callboard is at {keyed}"
    browse = keyed if page is not None and sys.stdout.isatty() else None
    threading.Thread(target=_announce, args=((reachable, port), notice, browse), daemon=True).start()
    uvicorn.run(
        served,
        factory=workers > 1,
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        ws="none",
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_GRACE,
    )


async def _try_store(store: str) -> None:
    async with Runtime(store=store, worker=False):
        pass


def _try_port(host: str, port: int) -> int:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise Invalid(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def _announce(address: tuple[str, int], notice: str, browse: str | None) -> None:
    import webbrowser

    while True:
        with contextlib.suppress(OSError), socket.create_connection(address):
            break
        time.sleep(0.05)
    print(notice, flush=True)
    if browse is not None:
        # Through a private file, since any user of the machine can read a browser's command line.
        with tempfile.TemporaryDirectory() as folder:
            hop = Path(folder, "callboard.html")
            hop.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(browse)}">')
            webbrowser.open(hop.as_uri())
            time.sleep(30)
