#!/usr/bin/env bash
# Makes format-2.tar.xz: work folders of the last release that kept no ledgers.
#
#   mkdir /tmp/release && git archive d000782 | tar -x -C /tmp/release
#   tests/files/make_format_2.sh /tmp/release
set -euo pipefail
archive=$(cd "$(dirname "$0")" && pwd)/format-2.tar.xz release=$(cd "$1" && pwd)
cd "$(mktemp -d)"
export PYTHONPATH=$release/shared:$release/tests XDG_CACHE_HOME=$PWD/cache
nunatak() { python -m nunatak "$@"; }

python - <<'END'
from pathlib import Path
import soundfile
from helpers import write_librispeech

clips = sorted(write_librispeech(Path("LibriSpeech"), train=3, dev=1, test=1).rglob("*.flac"))
Path("LJ/wavs").mkdir(parents=True)
for number, path in enumerate(clips):
    soundfile.write(f"LJ/wavs/{number}.wav", soundfile.read(path)[0][2000:4000], 16000)
Path("LJ/metadata.csv").write_text("".join(f"{number}|ab\n" for number in range(len(clips))))
END
small=(--attention-dim 4 --feedforward-dim 4 --keep-last-k 1 --max-steps 1)
nunatak run --recipe librispeech --work-dir asr --corpus-dir LibriSpeech --vocab-size 30 \
  --config "$release/tests/micro.yaml" --method ctc-beam-search --nbest 2 -- "${small[@]}" \
  --subsampling-channels 1 --use-ctc true --use-transducer true --decoder-dim 4 --joiner-dim 4 \
  --max-duration 2.4
nunatak audit --work-dir asr --num-workers 0
nunatak export --work-dir asr --format onnx,safetensors --int8 true
cp -r asr/exp copy
nunatak compare asr/exp copy --output asr/compare.html
nunatak run --recipe ljspeech --work-dir tts --corpus-dir LJ --max-seconds 0.1 \
  --config "$release/tests/micro_tts.yaml" -- "${small[@]}" --prenet-dim 2 --postnet-dim 2 \
  --reduction-factor 1
# Ownership is read from the head of a page, and from the name of a picture.
truncate -s '<2000' ./*/*.html ./*/exp/*.html tts/exp/media/*.png
tar --owner=0 --group=0 -cJf "$archive" asr tts
