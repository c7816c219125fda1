#!/usr/bin/env bash
# Prepares your own corpus: stages 0 to 2. See ./prepare.sh --help and docs/your-own-data.md.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

# shellcheck disable=SC2034
units='' vocab_size='' corpus_may_be_file=true
data_module_options
option units auto "Token type: bpe, char, or auto (char for unspaced scripts)."
option vocab_size 500 "Maximum BPE vocabulary size."
parse_options "$@"

if $demo; then die "the custom recipe has no demo. Give your corpus with --corpus-dir."; fi
[[ -n $corpus_dir ]] || die "give your corpus, a file or a folder, with --corpus-dir PATH."
# --allow-commands applies to one corpus only.
# shellcheck disable=SC2034
if was_given corpus_dir && ! was_given allow_commands; then allow_commands=false; fi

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
