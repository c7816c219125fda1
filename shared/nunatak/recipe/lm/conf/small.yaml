# An LSTM for up to a few million words, on a CPU.
lm-type: rnn
hidden-dim: 256
num-layers: 1
dropout: 0.1

optimizer: muon
lr: 0.01
warmup-steps: 50
num-epochs: 4
max-tokens: 2048

if lm-type is transformer:
  hidden-dim: 128
  num-layers: 3

if optimizer is not muon:
  lr: 0.003
