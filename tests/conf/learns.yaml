# Enough to learn the eight words of the tests' corpus.
base: micro
attention-dim: 48
feedforward-dim: 96
num-encoder-layers: 2
subsampling-channels: 8
dropout: 0
att-rate: 0.2
num-epochs: 10
lr: 0.006
warmup-steps: 40
log-interval: 20
enable-spec-aug: false
tensorboard: true
