"""A real llama-server on loopback, with the small model that scripts/llama.sh builds."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import httpx
import pytest

CACHE = Path(os.environ.get("CALLBOARD_CACHE") or Path.home() / ".cache" / "callboard")
SERVER = CACHE / "llama" / "bin" / "llama-server"
MODEL = CACHE / "smollm.gguf"


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CALLBOARD_REQUIRE_ALL") == "1" else pytest.skip)(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(context=2048, model=MODEL):
    """Gives the base URL of a server whose window is `context` tokens."""
    _require_llama()
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --threads 1 --offline"
    process = subprocess.Popen(
        [SERVER, "--model", model, *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 60
        while not _is_up(port):
            assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def llama():
    """`llama(context=2048)` gives the base URL of a server that lasts as long as the test module."""
    with ExitStack() as servers:
        yield cache(lambda context=2048: servers.enter_context(llama_server(context)))


@pytest.fixture(scope="module")
def thin_model(tmp_path_factory):
    """The model with one of its 30 layers: the same tokens and template, nonsense replies, many times the speed."""
    _require_llama()
    path = tmp_path_factory.mktemp("llama") / "thin.gguf"
    layers = ",".join(map(str, range(1, 30)))
    command = [SERVER.with_name("llama-quantize"), "--prune-layers", layers, MODEL, path, "COPY"]
    subprocess.run(command, check=True, capture_output=True)
    yield path
    path.unlink()


def _require_llama():
    require(SERVER.exists() and MODEL.exists(), "llama.cpp is missing: run scripts/llama.sh")


def _is_up(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).status_code == 200
    except httpx.TransportError:
        return False
