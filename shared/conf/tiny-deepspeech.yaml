# What --model deepspeech changes in tiny.
base: tiny
model: deepspeech
rnn-dim: 160
num-epochs: 12
optimizer: adamw # Muon's rate has been tuned only for the Conformer and the Zipformer.
lr: 0.002
