# shellcheck shell=bash disable=SC2034
# The functions of every prepare.sh. nunatak/recipe/pipeline/ reads and remembers the flags.
#
#   option NAME DEFAULT HELP   Declares a flag. Its value is then in $NAME.
#   data_module_options        Declares a flag for each field of the data module's PrepareOptions.
#   parse_options "$@"         Reads the flags. They override remembered values and defaults.
#   was_given NAME             Is true if the command line set the flag.
#   if stage N TITLE; then     Is true if stage N is to run.
#   step NAME [FLAGS]          Runs local/NAME.py for this recipe and work folder.

set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

recipe_dir=$(cd "$(dirname "$0")" && pwd -P) command_line=("$@") declared=() child='' last_saved=''
help_text='' given_options='' module_options='' has_memory='' is_saved='' # Python sets these.
has_module_options=false has_stepped=false
# The built-in flags. A script that sets one before parse_options changes its default.
option_names="stage stop_stage work_dir corpus_dir demo config parts mirror num_jobs features \
max_bad_share exclude musan_dir download_musan tokenizer lm lm_text lm_order hlg"
stage='' stop_stage='' work_dir='' corpus_dir='' demo='' config='' parts='' mirror='' features=''
max_bad_share='' exclude='' musan_dir='' download_musan=false tokenizer='' lm='' lm_text=''
lm_order='' hlg='' num_jobs=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

option() {
  printf -v "$1" %s "$2"
  option_names+=" $1" declared+=("$1=$3")
}
data_module_options() { has_module_options=true; }
is_option() { [[ " $option_names " == *" $1 "* ]]; }
was_given() { [[ " $given_options " == *" $1 "* ]]; }

# `script_state NAME...` sets `_state` to the declarations, and the values of the flags and of NAMEs.
script_state() {
  local name
  _state=("${declared[@]/#/option:}")
  for name in $option_names "$@"; do _state+=("variable:$name=${!name:-}"); done
}
pipeline() { "$NUNATAK_PYTHON" -P -m nunatak.recipe.pipeline.shell "$1" "$recipe_dir" "${@:2}"; }

parse_options() {
  local _state _assignments
  script_state has_module_options corpus_may_be_file
  # run.sh asks for this, to parse its own command line with the same declarations.
  if [[ ${command_line[0]:-} == --print-state ]]; then printf '\0%s' "${_state[@]}"; exit; fi
  if asks_early_help "$@"; then print_early_help "$0"; exit; fi
  find_python
  _assignments=$(pipeline parse "${_state[@]}" "${@/#/flag:}" "${command_line[@]/#/typed:}")
  eval "$_assignments" # Every value in it is quoted.
  if [[ -n $help_text ]]; then printf %s "$help_text"; exit; fi
  if [[ $features != */* ]]; then check_inputs; fi
  if $is_saved; then script_state; last_saved=${_state[*]}; fi
  # Until a stage has passed, a mistyped flag must not replace what is remembered.
  $has_memory || remember
  trap 'if (($? == 0)); then remember; fi' EXIT
  trap '[[ -z $child ]] || kill "$child" 2>/dev/null; wait; exit 130' INT TERM
}

# Refuses, before anything is written, an oversized LM input or another program's files in data/.
check_inputs() {
  if was_given lm_text && [[ -f $lm$lm_text && $lm != none ]] && ((stop_stage >= 2)); then
    "$NUNATAK_PYTHON" "$NUNATAK_ROOT/local/check_lm_input.py" ${lm:+--lm "$lm"} ${lm_text:+--lm-text "$lm_text"}
  fi
  [[ -d $work_dir/data ]] || return 0
  local noise=$download_musan
  if [[ -n $(noise_dir) ]]; then noise=true; fi
  step check_work_dir --stage "$stage" --stop-stage "$stop_stage" --parts "$parts" --noise "$noise" \
    --units="${units:-char}" --vocab-size="${vocab_size:-}" --tokenizer="$tokenizer" \
    --lm="$lm" --lm-order="$lm_order"
  has_stepped=false
}

remember() {
  local _state
  script_state
  # Jobs with --features I/N run on many machines at once, and must not write.
  if [[ $features == */* || $last_saved == "${_state[*]}" ]]; then return; fi
  pipeline remember "${_state[@]}"
  last_saved=${_state[*]}
}

stage() {
  if $has_stepped; then remember; fi
  ((stage <= $1 && $1 <= stop_stage)) || return 1
  log "== Stage $1: $2"
}

# If a recipe repeats a flag that a helper below passes too, the last one wins.
step() {
  local script=$NUNATAK_ROOT/local/$1.py flags=() is_last name
  for name in $module_options; do export "NUNATAK_OPTION_$name=${!name}"; done
  set -- --recipe "$recipe_dir" --work-dir "$work_dir" "${@:2}"
  while (($#)); do
    if [[ $1 == --* ]]; then is_last=$(($(times_given "${1%%=*}" "$@") == 1)); fi
    if ((is_last)); then flags+=("$1"); fi
    shift
  done
  "$NUNATAK_PYTHON" "$script" "${flags[@]}" & # In the background, a signal is passed on at once.
  child=$!
  wait "$child"
  child="" has_stepped=true
}

# Stage 0 uses --corpus-dir, synthesises the demo, or downloads the corpus.
get_corpus() {
  if [[ -n $corpus_dir ]]; then
    log "Using $corpus_dir"
  elif $demo; then
    step demo_corpus
  else
    step download --parts "$parts" ${mirror:+--mirror "$mirror"}
  fi
  if $download_musan; then step download --musan true ${mirror:+--mirror "$mirror"}; fi
}

make_manifests() {
  [[ $features != */* ]] || return 0
  step prepare_manifests --parts "$parts" --demo "$demo" ${corpus_dir:+--corpus-dir "$corpus_dir"} \
    --max-bad-share "$max_bad_share" --num-jobs "$num_jobs" ${exclude:+--exclude "$exclude"}
}

noise_dir() {
  local noise=$musan_dir folder
  for folder in ${corpus_dir:+"$corpus_dir/../musan"} "$work_dir/download/musan"; do
    if [[ -z $noise && -d $folder ]] && is_option musan_dir; then noise=$folder; fi
  done
  printf %s "$noise"
}

make_features() {
  local noise
  [[ $features != none ]] || return 0
  noise=$(noise_dir)
  step compute_fbank --max-bad-share "$max_bad_share" --num-jobs "$num_jobs" --features "$features" \
    ${noise:+--musan-dir "$noise"}
}

# Flags, such as --units and --vocab-size, go to local/train_tokenizer.py.
make_tokens() {
  step train_tokenizer "$@" ${tokenizer:+--tokenizer "$tokenizer"}
}

# The n-gram LM and its HLG. Flags go to local/prepare_lm.py.
# shellcheck disable=SC2120
make_language_model() {
  step prepare_lm --lm-order "$lm_order" --hlg "$hlg" ${lm:+--lm "$lm"} \
    ${lm_text:+--lm-text "$lm_text"} ${mirror:+--mirror "$mirror"} "$@"
}
