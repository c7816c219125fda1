# This trains a small corpus on two CPU cores in minutes.
attention-dim: 96
nhead: 4
feedforward-dim: 256
num-encoder-layers: 3
cnn-module-kernel: 15
subsampling-channels: 16
num-decoder-layers: 1
dropout: 0.05

num-epochs: 7
max-duration: 20
num-buckets: 8
num-workers: 0
optimizer: muon
lr: 0.003 # This is for the other optimisers. Muon's rate is in tiny-muon.yaml.
warmup-steps: 100
spec-aug-freq-width: 10
spec-aug-time-share: 0.05
spec-aug-time-warp-factor: 0
