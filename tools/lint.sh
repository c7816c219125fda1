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
mypy shared/nunatak local
# A script imports the modules beside it, so each folder of scripts is checked by itself.
MYPYPATH=tools mypy --explicit-package-bases tools/*.py
for folder in tools/{benchmarks,peers}/ egs/*/*/ egs/librispeech/ASR/zipformer/; do
  mypy "$folder"*.py
done
shellcheck -x run.sh .ci/run shared/*.sh tools/{,benchmarks/}*.sh tools/*.sbatch tests/simulated_gpu/run egs/*/*/prepare.sh
lint-imports
