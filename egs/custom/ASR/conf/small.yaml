# About 20M parameters, for one GPU.
attention-dim: 256
nhead: 4
feedforward-dim: 1024
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 3

num-epochs: 40
max-duration: 100
num-workers: 2
lr: 0.0015
warmup-steps: 1000
