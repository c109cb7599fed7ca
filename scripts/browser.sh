#!/usr/bin/env bash
# Install Chromium for the viewer's tests. Needs apt-get; does nothing once chromium is on the PATH.
set -euo pipefail

if ! command -v chromium >/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update --quiet=2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet=2 --no-install-recommends chromium
fi

chromium --version
