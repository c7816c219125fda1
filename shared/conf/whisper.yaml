# Fine-tunes a large Whisper with the settings of icefall's aishell/ASR/whisper, on 8 GPUs of 80 GB.
# It has never run at this size. For whisper-small or smaller, give --init-from without this config.
#
# It differs from icefall's recipe in these ways:
# - It mixes in no MUSAN, and freezes the two convolutions.
# - Every rank holds the whole optimiser state, where icefall shards it with DeepSpeed.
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
keep-last-epochs: 2 # A checkpoint with its optimiser state takes 19 GB.
