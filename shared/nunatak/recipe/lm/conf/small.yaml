# An LSTM for up to a few million words, on a CPU.
lm-type: rnn
hidden-dim: 256
num-layers: 1
dropout: 0.1

optimizer: muon
lr: 0.01
warmup-steps: 50
max-tokens: 2048

# An epoch of a small corpus's transcripts is only a few steps, so this config counts in steps.
max-steps: 2000
valid-interval: 100
valid-every-n-epochs: 0
save-every-n: 500
save-every-n-epochs: 0

if lm-type is transformer:
  hidden-dim: 128
  num-layers: 3

if optimizer is not muon:
  lr: 0.003
