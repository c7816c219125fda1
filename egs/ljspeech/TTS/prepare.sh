#!/usr/bin/env bash
# Prepares LJSpeech for text-to-speech: stages 0 to 2. See ./prepare.sh --help.
set -euo pipefail
# The helpers come from run.sh's checkout, or else from the one around this recipe, if there is one.
root=${NUNATAK_RUN_ROOT:-$(dirname "$0")/../../..}
[[ -f $root/shared/stages.sh ]] || root=${NUNATAK_ROOT:?set it to a checkout of nunatak}
# shellcheck source=shared/stages.sh
. "$root/shared/stages.sh"

units=''
data_module_options
option units char "Token type: char or phone."
parse_options "$@"

[[ $units == char || $units == phone ]] || die "--units is '$units'. Use char or phone."

if stage 0 "corpus"; then
  get_corpus
fi

if stage 1 "split, normalised text and mel spectrograms"; then
  make_manifests
  make_features
fi

if stage 2 "tokens"; then
  step spoken_tokens --units "$units"
fi
