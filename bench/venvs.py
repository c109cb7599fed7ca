"""A virtual environment for each peer, made on first use. `python bench/venvs.py [PEER...]` makes them ahead."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("CALLBOARD_CACHE", "~/.cache/callboard")).expanduser() / "peers"
EVERY_PEER = ["openai[aiohttp]", "orjson", "psutil", "uvloop"]
PEERS = {
    "agno": ["agno==3.1.10", "sqlalchemy[asyncio]", "aiosqlite"],
    "langgraph": ["langgraph==1.3.6", "langchain", "langchain-openai", "langgraph-checkpoint-sqlite"],
    "pydantic-ai": ["pydantic-ai-slim[openai]==2.85.0"],
    "openai-agents": ["openai-agents==0.30.0"],
    "autogen": ["autogen-agentchat==0.7.5", "autogen-ext[openai]==0.7.5"],
    "dbos": ["dbos==3.9.0"],
}
NO_CALLING_OUT = {
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
}


def python_for(name: str, extra_packages: Iterable[str] = ()) -> str:
    """The interpreter of a peer's environment. Only packages that it was not yet given are installed."""
    home = CACHE / name
    python, record = home / "bin" / "python", home / "installed.txt"
    wanted = {*EVERY_PEER, *PEERS[name], *extra_packages}
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        installed = set(record.read_text().splitlines()) if record.exists() else set()
        if wanted - installed:
            print(f"Installing {name} in {home}", file=sys.stderr)
            if not python.exists():
                subprocess.run([sys.executable, "-m", "venv", home], check=True)
            # uv compiles bytecode only when asked, and no peer should pay for that in the import row.
            uv = shutil.which("uv")
            pip = [uv, "pip", "install", "--compile-bytecode", "-p", python] if uv else [python, "-m", "pip", "install"]
            subprocess.run([*pip, "--quiet", *sorted(wanted)], check=True)
            record.write_text("\n".join(sorted(wanted | installed)))
    return str(python)


def offline_env() -> dict[str, str]:
    """The environment for a peer's process: this one's, with telemetry and version checks off."""
    return os.environ | NO_CALLING_OUT


if __name__ == "__main__":
    for peer in sys.argv[1:] or PEERS:
        print(python_for(peer))
