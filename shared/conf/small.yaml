# About 20M parameters, for one GPU.
attention-dim: 256
nhead: 4
feedforward-dim: 1024
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 3

num-epochs: 50
max-duration: 300
num-workers: 4
optimizer: muon
lr: 0.0015
warmup-steps: 2000
