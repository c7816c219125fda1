#!/usr/bin/env bash
# Prepares LibriSpeech: stages 0 to 2. See ./prepare.sh --help.
# shellcheck source=shared/stages.sh
. "${NUNATAK_ROOT:-$(dirname "$0")/../../..}/shared/stages.sh"

option size "" "mini, 100 or 960 hours (default: mini, or all that --corpus-dir has)"
option units bpe "Tokens: bpe or char"
option vocab_size 500 "Most pieces that BPE may learn"
parse_options "$@"

if was_given size; then
  held_out=dev-clean,dev-other,test-clean,test-other
  case $size in
    mini) parts=train-clean-5,dev-clean-2 ;;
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

if stage 2 "tokens"; then
  step train_tokenizer --units "$units" --vocab-size "$vocab_size"
fi
