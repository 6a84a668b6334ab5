#!/usr/bin/env bash
# Make .venv and install the project there at the tested versions, unless that is done. Uses uv if it is on PATH.
# PYTHON names the interpreter to use; otherwise the first one of version 3.12 or later that runs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

suits() { "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1; }

if ! suits .venv/bin/python; then
    if [[ -n ${PYTHON:-} ]]; then
        candidates=("$PYTHON")
    else
        # A name on PATH may be a pyenv shim that does not run, so pyenv's own folders are tried too.
        candidates=(python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python python3 python3.13 python3.14
            "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python python)
    fi
    found=
    for candidate in "${candidates[@]}"; do
        if suits "$candidate"; then found=$candidate && break; fi
    done
    if [[ -z $found ]]; then
        echo "error: found no Python of 3.12 or later with venv and pip. Install one, or set PYTHON to its path." >&2
        exit 2
    fi
    "$found" -m venv --clear .venv
fi

stamp=$(cat pyproject.toml setup.py constraints.txt | cksum)
if [[ $(cat .venv/installed 2>/dev/null) != "$stamp" ]]; then
    echo "Installing into .venv. PyTorch is several GB, so the first time takes minutes." >&2
    if command -v uv >/dev/null; then
        uv pip install --python .venv --compile-bytecode -c constraints.txt -e '.[test]'
    else
        .venv/bin/python -m pip install -c constraints.txt -e '.[test]'
    fi
    echo "$stamp" >.venv/installed
fi
