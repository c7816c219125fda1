# The sizes of icefall's LibriSpeech LMs, for hundreds of millions of words on GPUs.
lm-type: rnn
hidden-dim: 2048
num-layers: 3
dropout: 0

optimizer: adamw
lr: 0.001
warmup-steps: 2000
num-epochs: 5
max-tokens: 20000
valid-interval: 2000

if lm-type is transformer:
  hidden-dim: 768
  num-layers: 16
  nhead: 8
  feedforward-dim: 2048
  dropout: 0.1
  lr: 0.0005
