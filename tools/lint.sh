#!/usr/bin/env bash
# Checks style, types, shell scripts and the direction of imports.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

cd "$NUNATAK_ROOT"
install_requirements "$NUNATAK_ROOT/.venv" requirements-dev.txt
use_own_library
PATH=$NUNATAK_ROOT/.venv/bin:$PATH

ruff check .
ruff format --check .
mypy shared/nunatak local tools
for recipe in egs/*/*/; do # one at a time, since their modules have the same names
  mypy "$recipe"*.py
done
mypy egs/librispeech/ASR/zipformer/*.py
shellcheck -x run.sh .ci/run shared/*.sh tools/*.sh tools/*.sbatch tests/simulated_gpu/run egs/*/*/prepare.sh
lint-imports
