#!/usr/bin/env bash
# Installs the test dependencies into .venv, and runs the quick tests. Arguments go to pytest.
# --slow adds the rest: clusters, k2, installs, earlier releases and the longer training runs.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

cd "$NUNATAK_ROOT"
install_requirements "$NUNATAK_ROOT/.venv" requirements-dev.txt
use_own_library
# The tests start hundreds of processes, which should not each compile the library.
.venv/bin/python -m compileall -q shared/nunatak
# Many tests wait for a timeout or a scheduler, so one more process than cores keeps all cores busy.
processes=$(($(env -u OMP_NUM_THREADS nproc) + 1))
exec .venv/bin/python -m pytest -q --numprocesses "$processes" --maxprocesses 8 --dist worksteal "$@"
