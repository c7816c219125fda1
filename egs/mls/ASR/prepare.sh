#!/usr/bin/env bash
# Prepares one language of Multilingual LibriSpeech: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

language='' subset='' audio_format='' units='' vocab_size=''
option language german "german, polish, dutch, english, french, italian, portuguese or spanish"
option subset full "Train on all, or on limited supervision: full, 10h, 9h, 1h or 10min"
option audio_format opus "opus or flac: what to download, and what to take if both are there"
option units bpe "Tokens: bpe or char"
option vocab_size 500 "Most pieces that BPE may learn"
parse_options "$@"

NUNATAK_RECIPE_FLAGS=$(printf '%q ' --language "$language" --subset "$subset" --audio-format "$audio_format")
export NUNATAK_RECIPE_FLAGS
prepared_in_stage_1 language subset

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
