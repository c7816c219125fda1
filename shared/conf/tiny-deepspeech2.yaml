# What --model deepspeech2 changes in tiny.
base: tiny
model: deepspeech2
rnn-dim: 96
rnn-stride: 4
num-rnn-layers: 2
num-cnn-blocks: 1
cnn-channels: 16
optimizer: adamw # Muon's rate has been tuned only for the Conformer and the Zipformer.
lr: 0.003
