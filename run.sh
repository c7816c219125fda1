#!/usr/bin/env bash
# Prepares, trains and decodes a recipe. With no flags: the synthetic LibriSpeech demo.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/shared/common.sh"

if asks_early_help "$@"; then
  print_early_help ./run.sh "\
  --recipe TEXT      Recipe name or folder. (default: the librispeech demo)
  --world-size N     Number of training ranks, one per GPU.
  --method TEXT      Decoding method, such as ctc-beam-search.
  --avg N            Number of last epochs to average for decoding.
  --int8 BOOL        In stage 5, also export 8-bit weights. (default: false)

Flags for train.py go after \`--\`."
  exit
fi
find_python
exec "$NUNATAK_PYTHON" -P -m nunatak.cli.run "$@"
