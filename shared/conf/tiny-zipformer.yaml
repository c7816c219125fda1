# What --encoder zipformer changes in tiny.
base: tiny
encoder: zipformer
downsampling-factor: 2,4,2
num-encoder-layers: 1
encoder-dim: 96
encoder-unmasked-dim: 96
feedforward-dim: 192
num-heads: 4
query-head-dim: 16
cnn-module-kernel: 15,7,15
regularizer-steps: 1000
attention-decoder-dim: 96
attention-decoder-attention-dim: 96
attention-decoder-num-heads: 4
attention-decoder-feedforward-dim: 256
