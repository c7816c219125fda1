# A Conformer-CTC that trains a small corpus on two CPU cores in minutes.
encoder: conformer
attention-dim: 96
nhead: 4
feedforward-dim: 256
num-encoder-layers: 3
cnn-module-kernel: 15
subsampling-channels: 16
num-decoder-layers: 1
dropout: 0.05

optimizer: muon
lr: 0.008
schedule: cosine
warmup-steps: 100

num-epochs: 7
max-duration: 20
num-buckets: 8
num-workers: 0
spec-aug-freq-width: 10
spec-aug-time-share: 0.05
spec-aug-time-warp-factor: 0

if init-from is not none:
  optimizer: adamw # The learning rates for fine-tuning were tuned with AdamW.

if optimizer is not muon:
  lr: 0.003 # AdamW diverges at Muon's learning rate.

if encoder is fastconformer:
  cnn-module-kernel: 9
  subsampling-factor: 4 # A small corpus has short tokens, which frames of 80 ms cannot hold.
  subsampling-channels: 32

if encoder is zipformer:
  downsampling-factor: 2,4,2
  num-encoder-layers: 1
  encoder-dim: 96
  encoder-unmasked-dim: 96
  feedforward-dim: 192
  num-heads: 4
  query-head-dim: 16
  cnn-module-kernel: 15,7,15
  regularizer-steps: 1000
  attention-decoder-dim: 96
  attention-decoder-attention-dim: 96
  attention-decoder-num-heads: 4
  attention-decoder-feedforward-dim: 256

# Muon's learning rate has been tuned only for the Conformer and the Zipformer.
if model or encoder is deepspeech:
  rnn-dim: 160
  optimizer: adamw
  lr: 0.002
  num-epochs: 12

if model or encoder is deepspeech2:
  rnn-dim: 96
  rnn-stride: 4
  num-rnn-layers: 2
  num-cnn-blocks: 1
  cnn-channels: 16
  optimizer: adamw
  lr: 0.003

if use-transducer is true:
  decoder-dim: 96
  joiner-dim: 96
  transducer-warmup-steps: 200
  rnnt-type: modified # On the regular lattice, a small model drops a repeated word.
