#!/usr/bin/env bash
# Packs into .pack/ what tools/gpu_checks.sh needs on a GPU machine that has no network.
#
#   tools/pack_offline.sh [PYTHON_VERSION [ICEFALL_DIR]]     the default version is 3.12
#
#   .pack/wheels    the speech packages, about 20 MB
#   .pack/av        PyAV, about 40 MB
#   .pack/numba     numba and llvmlite, for the beam searches
#   .pack/speech    LibriSpeech from ../shared/data, if that is there, about 40 MB
#   .pack/icefall   the model files of that checkout, which the benchmarks compare with
#
# The machine needs torch, Triton and the usual scientific packages. Copy the checkout there with
# .pack/, whose folders may travel one at a time. gpu_checks.sh unpacks what it finds.
set -euo pipefail
# shellcheck source=shared/common.sh
. "$(dirname "$0")/../shared/common.sh"

# Every other package of requirements.txt goes into .pack/wheels.
ON_MACHINE='torch|numpy|scipy|sentencepiece|tensorboard|matplotlib|onnx|onnxruntime'
ON_MACHINE+='|tokenizers|huggingface-hub|safetensors'
THEIR_NEEDS=(audioread cytoolz intervaltree cffi pycparser more-itertools typeguard)

case ${1:-} in -h | --help) sed -n '2,/^set/s/^# \{0,1\}//p' "$0" && exit ;; esac
version=${1:-3.12} icefall_dir=${2:-} pack=$NUNATAK_ROOT/.pack speech=$NUNATAK_ROOT/../shared/data
[[ $version =~ ^3\.[0-9]+$ ]] || die "$version is no version of Python, such as 3.12. See --help."
[[ -z $icefall_dir || -d $icefall_dir/egs ]] || die "$icefall_dir is no checkout of icefall."

download() {
  local platforms=(manylinux2014_x86_64 manylinux1_x86_64 manylinux_2_{17,24,27,28,31,34}_x86_64)
  python3 -m pip download --quiet --no-deps --only-binary :all: --python-version "$version" \
    "${platforms[@]/#/--platform=}" --dest "$@"
}

rm -rf "$pack"/{wheels,av,numba,speech,icefall}
mapfile -t wanted < <(grep -oE '^[a-z0-9-]+==[^ ]+' "$NUNATAK_ROOT/requirements.txt" |
  grep -vE "^($ON_MACHINE|av|numba)==")
download "$pack/wheels" "${wanted[@]}" "${THEIR_NEEDS[@]}"
download "$pack/av" "$(grep '^av==' "$NUNATAK_ROOT/requirements.txt")"
download "$pack/numba" "$(grep '^numba==' "$NUNATAK_ROOT/requirements.txt")" 'llvmlite==0.50.*'
if [[ -f $speech/librispeech.tar.gz ]]; then
  install -D -m 644 -t "$pack/speech" "$speech"/{unpack.py,librispeech.tar.gz}
fi
for recipe in ${icefall_dir:+egs/aishell/ASR/conformer_ctc egs/librispeech/ASR/zipformer}; do
  for file in "$icefall_dir/$recipe"/*.py; do
    if [[ -f $file ]]; then install -D -m 644 -t "$pack/icefall/$recipe" "$file"; fi
  done
done
du -sh "$pack"/*
