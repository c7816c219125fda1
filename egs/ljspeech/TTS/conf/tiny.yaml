# Trains the demo on two CPU cores in minutes.
attention-dim: 128
nhead: 4
feedforward-dim: 256
num-encoder-layers: 2
num-decoder-layers: 3
reduction-factor: 4
prenet-dim: 128
prenet-dropout: 0.1 # enough for so regular a voice; for a natural one, keep the default 0.5
postnet-dim: 96
postnet-layers: 3
dropout: 0

num-epochs: 24
valid-every-n-epochs: 2
max-duration: 21
num-buckets: 8
num-workers: 0
optimizer: adamw
lr: 0.002
lr-scaling: sqrt
warmup-steps: 100
grad-clip: 1
