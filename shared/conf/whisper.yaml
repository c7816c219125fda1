# Fine-tunes a large Whisper with the settings of icefall's aishell/ASR/whisper, on 8 GPUs of 80 GB.
# It has never run at this size. For whisper-small or smaller, give --init-from without this config.
#
# Unlike icefall's recipe, it mixes in no MUSAN, and freezes the two convolutions. Where icefall
# takes DeepSpeed, give --shard-model true. See docs/large-runs.md.
init-from: openai/whisper-large-v3

optimizer: adamw
lr: 0.00001
schedule: eden
warmup-steps: 500
lr-batches: 5000
lr-epochs: 6
label-smoothing: 0.1

# icefall stores each cut at three speeds, so its epoch is three passes over the audio.
passes-per-epoch: 3
num-epochs: 10
max-duration: 200
num-workers: 8
keep-last-epochs: 2 # A checkpoint with its optimiser state takes 25 GB.
