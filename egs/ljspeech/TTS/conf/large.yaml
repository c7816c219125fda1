# The width and depth of the Transformer TTS paper's model, for one GPU or many. Untuned too.
base: small
attention-dim: 512
nhead: 8
feedforward-dim: 2048
num-encoder-layers: 6
num-decoder-layers: 6
postnet-dim: 512

num-epochs: 400
lr: 0.0005
