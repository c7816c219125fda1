#!/usr/bin/env bash
# Runs every test and benchmark that needs a GPU. It is sized for half an hour on one H100.
#
#   tools/gpu_checks.sh --out DIR [--corpus-dir LibriSpeech] [--icefall-dir DIR] [PART...]
#
#   tests    tests/gpu
#   mini     Mini LibriSpeech with conf/mini.yaml, and its greedy WER
#   speed    `large` at --max-duration 200 and 1000, against icefall if its checkout is given
#   medium   the same for the `medium` Zipformer
#   decode   tools/benchmark_decode.py on mini's model, with WER on speakers held out of tuning
#   nodes    two ranks on one GPU under real NCCL, with DDP and then sharded
#   trial    each fast path's verdict and speed, and the kernels against torch's
#   rnnt     `medium`'s step and greedy search with a transducer, against those with CTC
#   input    data wait with stored and on-the-fly features, --max-duration auto, and a trace
#   seeds    dev loss of the fast path, beside that of three plain seeds
#   tts      the text-to-speech demo
#
# The default is all parts, in this order of importance. Each writes DIR/PART.log, and is stopped
# before 10 minutes are over. On a machine with no network, see tools/pack_offline.sh.
# Those that need LibriSpeech prepare it once, from --corpus-dir or else by downloading.

# shellcheck disable=SC2329  # Parts are called by their names.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

PART_SECONDS=580
ALL_PARTS=(tests mini speed medium decode nodes trial rnnt input seeds tts)
PLAIN=(--compile false --cuda-graphs false --overlap-copies false --kernels false)

python() { "$NUNATAK_PYTHON" "$@"; }
benchmark() { python "$NUNATAK_ROOT/tools/benchmark_train.py" "$@"; }
train() { python -m nunatak train --recipe librispeech --work-dir "$out/librispeech" "$@"; }

prepare() {
  [[ ! -f $out/librispeech/prepared ]] || return 0
  local corpus=(--size mini)
  [[ -z $corpus_dir ]] || corpus=(--corpus-dir "$corpus_dir")
  "$NUNATAK_ROOT/egs/librispeech/ASR/prepare.sh" --work-dir "$out/librispeech" "${corpus[@]}" \
    --vocab-size 100 --config mini --official-lm none --hlg false
  touch "$out/librispeech/prepared"
}

part_tests() {
  cd "$NUNATAK_ROOT"
  python -m pytest -q -p no:cacheprovider --numprocesses 6 --slow tests/gpu
}

part_trial() {
  python -m nunatak doctor --speed
  python "$NUNATAK_ROOT/tools/benchmarks/kernels.py"
  python "$NUNATAK_ROOT/tools/benchmarks/operators.py" --configs large,medium
}

time_config() {
  local config=$1 part=$2 seconds theirs=()
  [[ -z $icefall_dir ]] || theirs=(icefall icefall-bf16)
  for seconds in 200 1000; do
    benchmark ${icefall_dir:+--icefall-dir "$icefall_dir"} --contenders "${theirs[@]}" plain ours \
      --config "$config" --max-duration "$seconds" --steps $((30000 / seconds)) --untimed-steps 10 \
      --results "$out/$part-$seconds.jsonl"
  done
}

part_speed() { time_config large speed; }

part_medium() { time_config medium medium; }

part_rnnt() {
  prepare
  benchmark --work-dir "$out/librispeech" --tokenizer 500 --config medium --max-duration 1000 \
    --contenders ours transducer --steps 30 --untimed-steps 10 --results "$out/rnnt.jsonl"
  python "$NUNATAK_ROOT/tools/benchmark_decode.py" --work-dir "$out/librispeech" --checks speed \
    --untrained medium --transducer true
}

part_input() {
  local flags=(--contenders ours --max-duration 1000 --steps 120 --on-the-fly-feats true)
  benchmark "${flags[@]}" --results "$out/input-workers.jsonl"
  benchmark "${flags[@]}" --device-features true --results "$out/input-device.jsonl"
  prepare
  train --config large --exp-dir "$out/auto" --max-duration auto --max-steps 8 --profile
  rm -f "$out"/auto/*.pt
}

part_seeds() {
  local seed short=(--max-steps 400 --warmup-steps 80 --if-changed restart)
  prepare
  for seed in 1 2 3; do
    train --exp-dir "$out/seed-$seed" --seed "$seed" "${short[@]}" "${PLAIN[@]}"
  done
  train --exp-dir "$out/seed-1-fast" --seed 1 "${short[@]}" --compile true --device-features true
  for seed in "$out"/seed-{1,2,3,1-fast}; do
    echo "${seed##*/}: $(grep -o '"valid_loss": [^,}]*' "$seed/metrics.jsonl" | tail -n 1)"
  done
}

part_mini() {
  prepare
  time train
  python -m nunatak decode --recipe librispeech --work-dir "$out/librispeech"
}

part_decode() {
  [[ -f $out/librispeech/exp/best-valid-error.pt ]] || die "decode needs the model of the part mini."
  python "$NUNATAK_ROOT/tools/benchmark_decode.py" --work-dir "$out/librispeech" --utterances 20 --hours 5
  python "$NUNATAK_ROOT/tools/benchmark_decode.py" --work-dir "$out/librispeech" --checks speed \
    --untrained large
}

# NCCL takes two ranks on one card only if they seem to be on two hosts.
train_on_two_nodes() {
  local rank ranks=()
  for rank in 0 1; do
    RANK=$rank WORLD_SIZE=2 LOCAL_RANK=0 NCCL_HOSTID=node-$rank NCCL_SOCKET_IFNAME=lo \
      train --compile false --if-changed restart "$@" &
    ranks+=("$!")
  done
  for rank in "${ranks[@]}"; do wait "$rank"; done
}

part_nodes() {
  prepare
  train_on_two_nodes --exp-dir "$out/nodes" --max-steps 60
  train_on_two_nodes --exp-dir "$out/sharded" --max-steps 10 --shard-model true --optimizer adamw
}

# Installs what tools/pack_offline.sh has packed, beside the packages of this machine's Python.
unpack() {
  local pack=$NUNATAK_ROOT/.pack unpacked=$NUNATAK_ROOT/.venv-offline wheel
  export NUNATAK_PYTHON=${NUNATAK_PYTHON:-$(command -v python3)}
  export PYTHONPATH=$unpacked${PYTHONPATH:+:$PYTHONPATH}
  for wheel in "$pack"/*/*.whl; do
    if [[ -f $wheel && ! -f $unpacked/${wheel##*/}.done ]]; then
      python -m zipfile --extract "$wheel" "$unpacked" && touch "$unpacked/${wheel##*/}.done"
    fi
  done
  if [[ -d $pack/speech ]]; then python "$pack/speech/unpack.py" "$unpacked" librispeech; fi
  if [[ -z $corpus_dir && -d $unpacked/LibriSpeech ]]; then
    given+=(--corpus-dir "$unpacked/LibriSpeech")
  fi
  if [[ -z $icefall_dir && -d $pack/icefall ]]; then given+=(--icefall-dir "$pack/icefall"); fi
}

part_tts() {
  time "$NUNATAK_ROOT/run.sh" --recipe ljspeech --demo true --work-dir "$out/ljspeech"
}

out='' corpus_dir='' icefall_dir='' parts=() is_inner=false given=()
while (($#)); do
  case $1 in
    -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0" && exit ;;
    --inner) is_inner=true ;;
    --out | --corpus-dir | --icefall-dir)
      (($# > 1)) || die "$1 needs a folder."
      [[ $1 == --out || -d $2 ]] || die "$2: there is no such folder. Check $1."
      (($(times_given "$1" "$@") == 1)) || die "$1 is given twice. Leave one out."
      name=${1#--}
      printf -v "${name//-/_}" %s "$(realpath -m "$2")"
      given+=("$1" "$2")
      shift
      ;;
    *)
      [[ " ${ALL_PARTS[*]} " == *" $1 "* ]] || die "unknown part $1. Use: ${ALL_PARTS[*]}."
      parts+=("$1")
      ;;
  esac
  shift
done
[[ -n $out ]] || die "give --out, a folder for the results. See --help."
if $is_inner; then
  "part_${parts[0]}"
  exit
fi

if [[ -d $NUNATAK_ROOT/.pack ]]; then unpack; fi
find_python
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
  die "torch sees no GPU. Run \`nunatak doctor\`."
((${#parts[@]})) || parts=("${ALL_PARTS[@]}")
mkdir -p "$out"
failed=0
for part in "${parts[@]}"; do
  log "== $part (the log is $out/$part.log)"
  started=$SECONDS outcome=passed
  timeout --kill-after 15 "$PART_SECONDS" bash "$0" --inner "${given[@]}" "$part" \
    >"$out/$part.log" 2>&1 </dev/null &
  trap 'kill "$!"; wait; exit 130' INT TERM
  wait "$!" || outcome="failed with status $?"
  # A fall-back still trains, but its figures are not those of the fast path.
  if [[ $part != tests ]] && grep -E "Training without|FAILED" "$out/$part.log"; then outcome="fell back"; fi
  [[ $outcome == passed ]] || failed=1
  tail -n 12 "$out/$part.log"
  echo "$part: $outcome, $((SECONDS - started)) s" | tee -a "$out/summary.txt"
done
exit "$failed"
