# The width and depth of icefall's conformer_ctc, with its attention decoder.
attention-dim: 512
nhead: 8
feedforward-dim: 2048
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 6
att-rate: 0.7

num-epochs: 60
max-duration: 500
num-workers: 8
lr: 0.001
warmup-steps: 10000
