#!/usr/bin/env bash
# Prepares the Free Spoken Digit Dataset: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

units='' vocab_size=64 # Enough for one token per word.
option units bpe "Token type: bpe or char."
parse_options "$@"

if stage 0 "corpus"; then
  get_corpus
fi

if stage 1 "manifests and features"; then
  make_manifests
  make_features
fi

if stage 2 "tokens and language model"; then
  make_tokens --units "$units" --vocab-size "$vocab_size"
  make_language_model
fi
