"""What the scripts here share: their options, a place to measure, and a verdict on each target."""

import argparse
import compileall
import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from venvs import CACHE, offline_env, python_for

import callboard
import callboard_protocol
from callboard.cli.benchmark.harness import Lab, open_lab


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="only check that it works; the figures mean little")
    return parser


def bench_lab() -> contextlib.AbstractContextManager[Lab]:
    """Stores go under the cache folder, since /tmp is often memory."""
    for package in (callboard, callboard_protocol):  # as an install does, and as the peers have it
        compileall.compile_dir(package.__path__[0], quiet=1)
    CACHE.mkdir(parents=True, exist_ok=True)
    return open_lab(CACHE.parent, paths=[str(Path(__file__).parent)])


def peer_lab(lab: Lab, peer: str) -> Lab:
    python = sys.executable if peer == "bare" else python_for(peer)
    return replace(lab, subject=f"peers.{peer.replace('-', '_')}", python=python, env=offline_env())


def verdict(figure: str, target: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'} {figure} (target: {target})", flush=True)
