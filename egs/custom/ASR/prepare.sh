#!/usr/bin/env bash
# Prepares your own corpus: stages 0 to 2. See ./prepare.sh --help and docs/your-own-data.md.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

units='' vocab_size='' corpus_may_be_file=true
option audio_column "" "Name or number of the column of audio paths (default: by its name)"
option text_column "" "Name or number of the column of transcripts (default: by its name)"
option speaker_column "" "Name or number of the column of speakers (default: by its name)"
option skip_tables "" "Do not read these files of the corpus folder"
option allow_commands false "Run the shell commands in wav.scp or lhotse manifests"
option dev_share 0.1 "Share for dev, if the corpus has none"
option test_share 0.1 "Share for test, if the corpus has no splits"
option split_seed 0 "Seeds those splits"
option text_case upper "The letter case of all text: upper, lower or keep"
option punctuation remove "remove or keep"
option sample_rate 16000 "Of the features; 8000 suits telephone speech"
option units auto "Tokens: bpe, char, or auto for char where words are not spaced"
option vocab_size 500 "Most pieces that BPE may learn"
parse_options "$@"

if $demo; then die "the custom recipe has no demo. Give your corpus with --corpus-dir."; fi
[[ -n $corpus_dir ]] || die "give your corpus, a file or a folder, with --corpus-dir PATH."
# Consent to run commands is for one corpus.
# shellcheck disable=SC2034
if was_given corpus_dir && ! was_given allow_commands; then allow_commands=false; fi

export NUNATAK_RECIPE_FLAGS=""
for name in audio_column text_column speaker_column skip_tables allow_commands dev_share test_share \
  split_seed text_case punctuation sample_rate; do
  [[ -z ${!name} ]] || NUNATAK_RECIPE_FLAGS+=" --$name='${!name//\'/\'\\\'\'}'"
  if ((stage == 2)) && ! grep -qixF "$name=${!name}" "$memory"; then
    die "$work_dir/data was not prepared with --${name//_/-} ${!name}. Start from --stage 0."
  fi
done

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
