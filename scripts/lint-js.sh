#!/usr/bin/env bash
# Lint the viewer and check its formatting. Needs Node. Pass --write to fix what can be fixed.
set -euo pipefail

cd "$(dirname "$0")/.."
npx --yes @biomejs/biome@2.6.12 check --error-on-warnings "$@"
