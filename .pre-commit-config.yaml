# Uses the linters that `tools/setup lint` installs. clang-tidy is too slow for a hook; `make lint` runs it.
repos:
  - repo: local
    hooks:
      - id: lint
        name: clang-format and ruff
        entry: .deps/python/bin/python tools/lint.py --fix clang-format ruff
        language: system
        files: \.(cpp|h|py)$
        require_serial: true
