# Small enough for two CPU cores.
attention-dim: 96
nhead: 4
feedforward-dim: 256
num-encoder-layers: 3
cnn-module-kernel: 15
subsampling-channels: 16
num-decoder-layers: 1
dropout: 0.05

num-epochs: 20
max-duration: 30
num-buckets: 8
num-workers: 0
lr: 0.003
warmup-steps: 100
spec-aug-freq-width: 15
spec-aug-time-share: 0.15
spec-aug-time-warp-factor: 0
