# shellcheck shell=bash
# Every prepare.sh shares this file. It reads the flags, has the work folder remember them, and
# runs the stages.
#
#   option NAME DEFAULT HELP   Declares a flag. Its value is then in $NAME.
#   data_module_options        Declares a flag for each field of the data module's PrepareOptions.
#   parse_options "$@"         Reads the flags. They win over remembered values and defaults.
#   if stage N TITLE; then     Is true if stage N is to run.
#   step NAME [FLAGS]          Runs local/NAME.py for this recipe and work folder.

set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

recipe_dir=$(cd "$(dirname "$0")" && pwd -P)
command_line=("$@") option_names=() option_help=() given=" " child="" has_stepped=false is_tts=false
module_options=() path_options=" tokenizer lm_text exclude " list_options=" parts "
if [[ -f $recipe_dir/tts_datamodule.py ]]; then is_tts=true; fi

option() {
  printf -v "$1" %s "$2"
  option_names+=("$1")
  option_help+=("$(printf '  --%-15s %s' "${1//_/-}" "$3${2:+ (default: $2)}")")
}

data_module_options() {
  local described name kind default help
  if asks_early_help "${command_line[@]}"; then
    option_help+=("  The data module's own flags are listed here once nunatak is installed.")
    return
  fi
  find_python
  described=$("$NUNATAK_PYTHON" -P -m nunatak.recipe.prepare_step "$recipe_dir")
  while IFS=$'\x1f' read -r name kind default help && [[ -n $name ]]; do
    option "$name" "$default" "$help"
    module_options+=("$name")
    if [[ $kind == Path ]]; then path_options+="$name "; fi
    if [[ $kind == list ]]; then list_options+="$name "; fi
  done <<<"$described"
}

stage='' stop_stage='' work_dir='' corpus_dir='' demo='' musan_dir='' mirror='' parts=''
download_musan=false num_jobs='' max_bad_share='' features='' exclude=''
option stage 0 "Start at this stage: 0 download, 1 manifests and features, 2 tokens and language model."
option stop_stage 2 "Stop after this stage."
option work_dir "" "Write data/ into this folder, and not into the recipe's own."
option corpus_dir "" "Use this unpacked corpus, and download nothing."
option demo false "Use a small corpus of synthetic speech."
option parts "" "Prepare only these parts of the corpus. Separate them with commas."
option config "" "Have the work folder remember this config for training."
if ! $is_tts; then
  option musan_dir "" "Take noise from this folder, and not from musan/ beside the corpus or in download/."
  option download_musan false "Download MUSAN, which is 11 GB of noise, in stage 0."
fi
option mirror "" "Download from this server, which has the same paths as the corpus's home."
option num_jobs "$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)" "Run stage 1 in this many processes."
option features all "Compute all features, none, or share I of N as I/N, to split the work over machines."
option max_bad_share 0.02 "Leave out at most this share of a training part as unusable."
option exclude "" "Leave out the training utterances whose ids this file lists, as nunatak audit writes it."
tokenizer='' lm='' lm_text='' lm_order='' hlg=''
if [[ -f $recipe_dir/decode.py ]]; then
  option tokenizer "" "Use this SentencePiece model, tokens.txt or tokenizer.json, and learn no tokens."
  option lm "" "Use this ARPA file and train no language model. With none, have no model at all."
  option lm_text "" "Train the language model on this text, and not on the transcripts."
  option lm_order 3 "Train a language model of this order."
  option hlg auto "Build the decoding graph now: true, false, or auto to build it if that takes under 3 GB."
fi
not_remembered=" stage stop_stage work_dir num_jobs features "

is_option() { [[ $1 =~ ^[a-z_0-9]+$ && " ${option_names[*]} " == *" $1 "* ]]; }
was_given() { [[ $given == *" $1 "* ]]; }

# Paths are remembered, so they must not depend on the current folder.
absolute() {
  case $1 in
    "" | /*) printf %s "$1" ;;
    \~/*) printf %s "$HOME/${1#*/}" ;;
    *) printf %s "$PWD/$1" ;;
  esac
}

as_boolean() {
  case $(tr '[:upper:]' '[:lower:]' <<<"${!1}") in
    true | yes | y | t | on | 1) printf -v "$1" true ;;
    false | no | n | f | off | 0) printf -v "$1" false ;;
    *) die "--${1//_/-} is '${!1}'. Use true or false." ;;
  esac
}

read_flags() {
  local flag name value
  while (($#)); do
    flag=${1%%=*} name=${flag#--} name=${name//-/_}
    if [[ $flag == -h || $flag == --help ]]; then
      printf '%s\n' "usage: $0 [FLAGS]" "" "${option_help[@]}"
      exit 0
    fi
    if [[ $flag != --* ]] || ! is_option "$name"; then
      die "unknown flag $flag. See $0 --help. With run.sh, flags for train.py go after \`--\`."
    fi
    if [[ $1 == *=* ]]; then value=${1#*=}; else
      (($# > 1)) || die "$flag needs a value."
      shift
      value=$1
    fi
    shift
    [[ $value != *$'\n'* ]] || die "$flag cannot hold a line break."
    # A recipe may put flags of its own before the user's, which then win.
    if was_given "$name" && (($(times_given "$flag" "${command_line[@]}") > 1)); then
      [[ $list_options == *" $name "* ]] ||
        die "$flag is given twice, but it takes one value. Leave one out."
      value=${!name},$value
    fi
    if [[ $name == *_dir || $path_options == *" $name "* ]]; then value=$(absolute "$value"); fi
    case $name in
      lm) if [[ $value != none ]]; then value=$(absolute "$value"); fi ;;
      config) if [[ -f $value ]]; then value=$(absolute "$value"); fi ;;
    esac
    printf -v "$name" %s "$value"
    given+="$name "
  done
}

# `is_remembered NAME` is true if the work folder was last prepared with the value that NAME has now.
is_remembered() {
  local line
  line=$(grep -s "^$1=" "$memory") || [[ -z ${!1} ]] || return 1
  line=${line#*=}
  [[ ${line,,} == "${!1,,}" || ($1 == *_dir && $line -ef ${!1}) ]]
}

recall() {
  local line name
  grep -qxF "recipe=$recipe" "$memory" 2>/dev/null || return 0
  while IFS= read -r line; do
    name=${line%%=*}
    if is_option "$name" && ! was_given "$name"; then printf -v "$name" %s "${line#*=}"; fi
  done <"$memory"
}

remember() {
  local name
  [[ $features != */* ]] || return 0 # Many machines run these shares at once.
  mkdir -p "$work_dir/data"
  {
    echo "recipe=$recipe"
    for name in "${option_names[@]}"; do
      [[ $not_remembered == *" $name "* ]] || printf '%s=%s\n' "$name" "${!name}"
    done
  } >"$memory.$$"
  mv "$memory.$$" "$memory"
}

parse_options() {
  read_flags "$@"
  [[ $stage =~ ^-?[0-9]+$ && $stop_stage =~ ^[0-9]+$ ]] || die "--stage and --stop-stage take numbers."
  ((stage <= stop_stage && stage <= 2)) ||
    die "--stage $stage selects nothing: prepare.sh has stages 0 to 2. train.py comes next."
  case $features in
    all) ;;
    none) stop_stage=1 ;;
    */*) stage=1 stop_stage=1 ;;
    *) die "--features is '$features'. Use all, none, or I/N for the share of task I of N." ;;
  esac
  work_dir=${work_dir:-$recipe_dir}
  memory=$work_dir/data/prepare.conf
  recipe=$recipe_dir
  if [[ $recipe_dir == "$(cd "$NUNATAK_ROOT" && pwd -P)"/egs/*/* ]]; then
    recipe=$(basename "$(dirname "$recipe_dir")")
  fi
  as_boolean demo
  as_boolean download_musan
  if $demo && [[ -n $corpus_dir ]]; then die "give --demo true or --corpus-dir, not both."; fi
  prepared_in_stage_1 exclude "${module_options[@]}"
  if was_given corpus_dir || $demo; then
    given+="demo corpus_dir "
    prepared_in_stage_1 corpus_dir demo parts
    # The remembered parts are those of the remembered corpus.
    if ! is_remembered corpus_dir || ! is_remembered demo; then given+="parts "; fi
  fi
  if [[ -n $lm && -n $lm_text ]]; then die "give --lm or --lm-text, not both."; fi
  if [[ -n $lm ]] && was_given lm_order; then die "--lm trains no model. Leave out --lm-order."; fi
  # A flag for another language model replaces the remembered one.
  if was_given lm || was_given lm_text; then given+="lm lm_text "; fi
  if was_given lm_order; then given+="lm "; fi
  recall
  if [[ -n $lm$lm_text && $lm != none && ! -f $lm$lm_text ]] && ((stop_stage >= 2)); then
    die "$lm$lm_text: there is no such file. Check --lm${lm_text:+-text}, or give it '' to use the default."
  fi
  if [[ -n $corpus_dir && ! -d $corpus_dir ]] && ((stage <= 1)); then
    [[ -n ${corpus_may_be_file:-} && -f $corpus_dir ]] ||
      die "$corpus_dir: there is no such ${corpus_may_be_file:+file or }folder. Check --corpus-dir."
  fi
  if [[ $features == */* && ! -d $work_dir/data/manifests ]]; then
    die "$work_dir has no manifests. Run prepare.sh --features none first."
  fi
  find_python
  if was_given lm_text && [[ -f $lm$lm_text && $lm != none ]] && ((stop_stage >= 2)); then
    "$NUNATAK_PYTHON" "$NUNATAK_ROOT/local/check_lm_input.py" ${lm:+--lm "$lm"} ${lm_text:+--lm-text "$lm_text"}
  fi
  if [[ -d $work_dir/data && $features != */* ]]; then check_work_dir; fi
  # Until a stage has passed, a mistyped flag must not replace what is remembered.
  [[ -f $memory ]] || remember
  trap 'if (($? == 0)); then remember; fi' EXIT
  trap '[[ -z $child ]] || kill "$child" 2>/dev/null; wait; exit 130' INT TERM
}

# Refuses, before anything is written, if a stage would replace files that nunatak did not write.
check_work_dir() {
  local stages='' lang_dirs has_noise=$download_musan arpa='' number
  for number in 1 2; do
    if ((stage <= number && number <= stop_stage)); then stages+=${stages:+,}$number; fi
  done
  case ${tokenizer:+given}${units:-char} in
    given*) lang_dirs=lang_given ;;
    auto) lang_dirs=lang_char,lang_bpe_${vocab_size:-} ;;
    bpe | unigram) lang_dirs=lang_bpe_${vocab_size:-} ;;
    *) lang_dirs=lang_${units:-char} ;;
  esac
  if [[ -n $(noise_dir) ]]; then has_noise=true; fi
  if [[ -n $lm_order && -z $lm ]]; then arpa=$lm_order-gram.arpa; fi
  step check_work_dir --stages "$stages" --parts "$parts" --noise "$has_noise" \
    --lang-dirs "$lang_dirs" --arpa "$arpa"
  has_stepped=false
}

# Refuses a change to the named flags in a run that starts after stage 1, which they shape.
prepared_in_stage_1() {
  local name
  if ((stage < 2)) || [[ ! -f $memory ]]; then return; fi
  for name in "$@"; do
    ! was_given "$name" || is_remembered "$name" ||
      die "$work_dir/data was not prepared with --${name//_/-} ${!name}. Start from --stage 0."
  done
}

stage() {
  if $has_stepped; then remember; fi
  ((stage <= $1 && $1 <= stop_stage)) || return 1
  log "== Stage $1: $2"
}

# A recipe may repeat a flag that a helper below passes too, and then the last one counts.
step() {
  local script=$NUNATAK_ROOT/local/$1.py flags=() is_last name
  for name in "${module_options[@]}"; do export "NUNATAK_OPTION_$name=${!name}"; done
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

# Stage 0 takes the user's folder, speaks the demo, or downloads the corpus.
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

# Stage 1 is this step and the next.
make_manifests() {
  [[ $features != */* ]] || return 0
  step prepare_manifests --parts "$parts" --demo "$demo" ${corpus_dir:+--corpus-dir "$corpus_dir"} \
    --max-bad-share "$max_bad_share" --num-jobs "$num_jobs" ${exclude:+--exclude "$exclude"}
}

noise_dir() {
  local noise=$musan_dir folder
  for folder in ${corpus_dir:+"$corpus_dir/../musan"} "$work_dir/download/musan"; do
    if [[ -z $noise && -d $folder ]] && ! $is_tts; then noise=$folder; fi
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

# Stage 2 begins with the tokens. The flags --units and --vocab-size say which to learn.
make_tokens() {
  step train_tokenizer "$@" ${tokenizer:+--tokenizer "$tokenizer"}
}

# Stage 2 then makes the n-gram model and its graph. Any flags go to local/prepare_lm.py.
# shellcheck disable=SC2120
make_language_model() {
  step prepare_lm --lm-order "$lm_order" --hlg "$hlg" ${lm:+--lm "$lm"} \
    ${lm_text:+--lm-text "$lm_text"} ${mirror:+--mirror "$mirror"} "$@"
}
