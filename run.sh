#!/usr/bin/env bash
# Prepares, trains and decodes a recipe. With no flags: the synthetic LibriSpeech demo.
# See ./run.sh --help.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/shared/common.sh"

find_python
exec "$NUNATAK_PYTHON" -P -m nunatak.cli.run "$@"
