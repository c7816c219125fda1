# What --model deepspeech changes in tiny.
base: tiny
model: deepspeech
rnn-dim: 160
num-epochs: 12
lr: 0.002
