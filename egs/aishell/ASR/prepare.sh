#!/usr/bin/env bash
# Prepares AISHELL-1: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# shellcheck source=shared/stages.sh
. "${NUNATAK_ROOT:-$(dirname "$0")/../../..}/shared/stages.sh"

parse_options "$@"

if stage 0 "corpus"; then
  get_corpus
fi

if stage 1 "manifests and features"; then
  make_manifests
  make_features
fi

if stage 2 "tokens and language model"; then
  make_tokens --units char
  make_language_model
fi
