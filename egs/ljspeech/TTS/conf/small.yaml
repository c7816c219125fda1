# For one GPU. The learning rate and length are customary values, which no full run has tuned.
attention-dim: 256
nhead: 4
feedforward-dim: 1024
num-encoder-layers: 4
num-decoder-layers: 4
reduction-factor: 2

num-epochs: 200
valid-every-n-epochs: 2
save-every-n-epochs: 10
max-duration: 300
num-workers: 4
optimizer: adamw
lr: 0.001
lr-scaling: sqrt
warmup-steps: 4000
grad-clip: 1
