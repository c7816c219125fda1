#!/usr/bin/env bash
# Installs what the tests need into .venv, and runs them. Arguments go to pytest.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

cd "$NUNATAK_ROOT"
install_requirements "$NUNATAK_ROOT/.venv" requirements-dev.txt
use_own_library
# The tests start hundreds of processes, which should not each compile the library.
.venv/bin/python -m compileall -q shared/nunatak
exec .venv/bin/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
