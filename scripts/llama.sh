#!/usr/bin/env bash
# Install llama.cpp and a small real model for the tests. Needs micromamba; does nothing once both are there.
set -euo pipefail

cache="${CALLBOARD_CACHE:-$HOME/.cache/callboard}"
builder="$(cd "$(dirname "$0")/../.." && pwd)/shared/tools/smollm_gguf.py"
mkdir -p "$cache"

if [ ! -x "$cache/llama/bin/llama-server" ]; then
    micromamba create --yes --quiet --prefix "$cache/llama" --channel conda-forge "llama.cpp=*=cpu*"
fi

if [ ! -f "$cache/smollm.gguf" ]; then
    work="$(mktemp -d "$cache/build.XXXXXX")"
    trap 'rm -rf "$work"' EXIT
    python3 -m venv "$work/venv"
    "$work/venv/bin/pip" install --quiet gguf huggingface_hub ml_dtypes numpy safetensors
    "$work/venv/bin/python" "$builder" "$work/smollm.gguf"
    # Moved last, so that an interrupted build is not taken for a model.
    mv "$work/smollm.gguf" "$cache/smollm.gguf"
fi

echo "llama-server and smollm.gguf are in $cache"
