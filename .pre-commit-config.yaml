repos:
  - repo: https://github.com/pre-commit/pre-commit-hooks
    rev: v5.0.0
    hooks:
      - id: trailing-whitespace
      - id: end-of-file-fixer
      - id: check-yaml
      - id: check-toml
      - id: check-added-large-files
      - id: check-executables-have-shebangs
      - id: detect-private-key
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, shellcheck and import-linter
        entry: tools/lint.sh
        language: script
        pass_filenames: false
