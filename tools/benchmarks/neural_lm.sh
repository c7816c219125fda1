#!/usr/bin/env bash
# Compare our own neural LM with a 3-gram of the same text, on a weak acoustic model.
#
#   tools/benchmarks/neural_lm.sh LibriSpeech books.txt WORK_DIR
#
# It needs train-clean-5 and dev-clean. The text must hold none of the books behind dev-clean, which
# CHAPTERS.TXT lists. Half of dev-clean's speakers tune the scales, and the others are the test set.
set -euo pipefail
corpus=$(realpath "${1:?the LibriSpeech folder}")
text=${2:?the LM text}
work=${3:?a work folder}

# Link the first $3 utterances of speaker $1's first chapter into the part $2.
take() {
  local transcripts=("$1"/*/*.trans.txt)
  local chapter=${transcripts[0]%/*}
  local copy=$work/corpus/$2/${1##*/}/${chapter##*/}
  mkdir -p "$copy"
  head -n "$3" "${transcripts[0]}" | tee "$copy/${transcripts[0]##*/}" | while read -r id _; do
    ln -sf "$chapter/$id.flac" "$copy/"
  done
}

for speaker in "$corpus"/train-clean-5/*; do take "$speaker" train-clean-5 20; done
number=0
for speaker in "$corpus"/dev-clean/*; do
  if ((number++ % 2)); then take "$speaker" test-clean 8; else take "$speaker" dev-clean 5; fi
done

nunatak prepare --work-dir "$work" --corpus-dir "$work/corpus" --vocab-size 200 \
  --lm-text "$text" --hlg false
nunatak train --work-dir "$work" --config tiny --init-from openai/whisper-tiny --init-modules encoder \
  --init-vocabulary new --freeze-layers 2 --max-steps 450 --valid-every-n-epochs 0 --average-period 0
nunatak train-lm --work-dir "$work" --lm-text "$text"

decode() { nunatak decode --work-dir "$work" --test-sets test-clean "$@"; }
neural=(--neural-lm "$work/exp-lm/best-valid-error.pt")
decode
for beam in 32 256; do decode --method ctc-beam-search --beam-size "$beam"; done
decode --beam-size 32 "${neural[@]}"
decode --beam-size 32 "${neural[@]}" --neural-lm-fusion true

# Peak memory, on random sentences of 20 of the text's words.
for words in 1000000 8000000; do
  grep -oE '[A-Za-z]+' "$text" | shuf -r -n "$words" | pr -20 -a -t -s' ' -W 1000 > "$work/random.txt"
  /usr/bin/time -f "$words words: peak %M kB, %U CPU s" nunatak train-lm --work-dir "$work" \
    --lm-text "$work/random.txt" --exp-dir "$work/exp-lm-$words" --max-steps 10
done
