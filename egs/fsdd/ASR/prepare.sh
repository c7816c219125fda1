#!/usr/bin/env bash
# Prepares the Free Spoken Digit Dataset: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# shellcheck source=shared/stages.sh
. "${NUNATAK_ROOT:-$(dirname "$0")/../../..}/shared/stages.sh"

units=''
option units bpe "Tokens: bpe or char"
parse_options "$@"

if stage 0 "corpus"; then
  get_corpus
fi

if stage 1 "manifests and features"; then
  make_manifests
  make_features
fi

if stage 2 "tokens and language model"; then
  make_tokens --units "$units" --vocab-size 64  # enough for each word to be one token
  make_language_model
fi
