# Trains the demo on two CPU cores in minutes.
attention-dim: 128
nhead: 4
feedforward-dim: 256
num-encoder-layers: 2
num-decoder-layers: 3
reduction-factor: 4
prenet-dim: 64
postnet-dim: 64
postnet-layers: 3
dropout: 0

num-epochs: 20
max-duration: 30
num-buckets: 8
num-workers: 0
lr: 0.003
lr-scaling: sqrt
warmup-steps: 100
grad-clip: 1
