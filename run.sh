#!/usr/bin/env bash
# Prepares, trains and decodes a recipe. With no flags: the synthetic LibriSpeech demo.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/shared/common.sh"

if asks_early_help "$@"; then
  cat <<'HELP'
usage: ./run.sh [FLAGS] [-- FLAGS OF train.py]

Runs a recipe's stages: 0 download, 1 manifests and features, 2 tokens and language model, 3 train,
4 decode or synthesise, and on request 5 export.

  --recipe TEXT      A recipe in egs/, by its name or folder. The default is the librispeech demo.
  --corpus-dir PATH  Use this unpacked corpus, and download nothing.
  --demo BOOL        Use a small corpus of synthetic speech.
  --work-dir PATH    Write data/ and exp/ into this folder.
  --config TEXT      Train with this config: tiny, small, large or a YAML file.
  --world-size N     Train with this many ranks, one a GPU.
  --stage N          Start at this stage. (default: 0)
  --stop-stage N     Stop after this stage. (default: 4)
  --method TEXT      Decode with this search, such as ctc-beam-search.
  --avg N            Use the average of the last so many epochs.
  --int8 BOOL        In stage 5, also write a model with 8-bit weights. (default: false)

The first run installs requirements.txt into .venv, unless the active Python has nunatak. From then
on, --help also lists the recipe's own flags.
HELP
  exit
fi
find_python
exec "$NUNATAK_PYTHON" -P -m nunatak.cli.run "$@"
