# The width and depth of icefall's conformer_ctc, with its attention decoder.
attention-dim: 512
nhead: 4
feedforward-dim: 2048
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 6
att-rate: 0.7

num-epochs: 40
max-duration: 100
num-workers: 2
lr: 0.001
warmup-steps: 1000
