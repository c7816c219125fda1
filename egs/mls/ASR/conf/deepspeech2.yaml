# Deep Speech 2 on characters, for one GPU. On a CPU, use --config tiny --model deepspeech2.
base: small
model: deepspeech2
tokenizer: char
rnn-dim: 512
num-rnn-layers: 5
num-cnn-blocks: 3
optimizer: adamw
lr: 0.0005
