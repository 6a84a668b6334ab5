#!/usr/bin/env bash
# Install, then run the tests. Arguments go to pytest. Tests that need a GPU skip without one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup_venv.sh
export PATH="$PWD/.venv/bin:$PATH"
exec python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
