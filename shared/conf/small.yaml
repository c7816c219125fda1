# A Conformer-CTC of about 20M parameters, for one GPU.
encoder: conformer
attention-dim: 256
nhead: 4
feedforward-dim: 1024
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 3

optimizer: muon
lr: 0.0015
schedule: cosine
warmup-steps: 2000

num-epochs: 50
max-duration: 300
num-workers: 4

if init-from is not none:
  optimizer: adamw # The learning rates for fine-tuning were tuned with AdamW.

# About 20M parameters.
if encoder is fastconformer:
  cnn-module-kernel: 9

# icefall's small size, of 22M parameters.
if encoder is zipformer:
  num-encoder-layers: 2,2,2,2,2,2
  feedforward-dim: 512,768,768,768,768,768
  encoder-dim: 192,256,256,256,256,256
  encoder-unmasked-dim: 192,192,192,192,192,192
  cnn-module-kernel: 31,31,15,15,15,31
