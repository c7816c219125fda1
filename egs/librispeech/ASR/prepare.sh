#!/usr/bin/env bash
# Prepares LibriSpeech: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

size='' units='' vocab_size='' official_lm=''
option size "" "Training set: mini, 100 or 960 hours (default: mini, or all of --corpus-dir)"
option units unigram "Token type: unigram (as in icefall), bpe or char."
option vocab_size 500 "Maximum SentencePiece vocabulary size."
option official_lm auto "OpenSLR's LMs to download: 3-gram, both (with the 4-gram), none, or auto (the 3-gram if the corpus is downloaded)."
parse_options "$@"

lm_home=https://www.openslr.org/resources/11
trigram="$lm_home/3-gram.pruned.3e-7.arpa.gz#8f67ec741827742eee05799ab7605b50"
fourgram="$lm_home/4-gram.arpa.gz#6abdcd5b055bd482e4f9defe91d40408"
case $official_lm in
  3-gram) fetch=$trigram ;;
  both) fetch=$trigram,$fourgram ;;
  auto | none) fetch='' ;;
  *) die "--official-lm is '$official_lm'. Use auto, 3-gram, both or none." ;;
esac
if [[ -n $fetch ]] && was_given official_lm; then
  if was_given lm && [[ -n $lm$lm_text ]]; then die "give --official-lm or your own model, not both."; fi
  lm='' lm_text=''
fi

if was_given size; then
  held_out=dev-clean,dev-other,test-clean,test-other
  case $size in
    mini)
      # Mini LibriSpeech has no test part of its own, so a copy that is there may lack one.
      parts=train-clean-5,dev-clean-2
      if [[ -d ${corpus_dir:-$work_dir/download/LibriSpeech}/test-clean ]] || $demo ||
        [[ -z $corpus_dir && $stage -le 0 ]]; then parts+=,test-clean; fi
      ;;
    100) parts=train-clean-100,$held_out ;;
    960) parts=train-clean-100,train-clean-360,train-other-500,$held_out ;;
    *) die "--size is '$size'. Use mini, 100 or 960, or name the parts with --parts." ;;
  esac
fi

if stage 0 "corpus"; then
  get_corpus
fi

if stage 1 "manifests and features"; then
  make_manifests
  make_features
fi

if stage 2 "tokens and language model"; then
  make_tokens --units "$units" --vocab-size "$vocab_size"
  if [[ $official_lm == auto && -z $corpus_dir && -d $work_dir/download/LibriSpeech ]] && ! $demo; then
    fetch=$trigram
  fi
  if [[ -n $lm$lm_text ]]; then fetch=''; fi
  if [[ $official_lm == auto ]]; then must_fetch=false; else must_fetch=true; fi
  make_language_model --fetch "$fetch" --must-fetch "$must_fetch"
fi
