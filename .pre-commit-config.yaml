# The tools come from .venv (scripts/setup_venv.sh), so their versions are those that CI runs.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck --external-sources
        language: system
        types: [shell]
