# Mini LibriSpeech (5 hours) in about 8 minutes on one H100. Untuned, and never run on that card:
# the values are reasoned, and num-epochs assumes 50 ms a step.
#   ./run.sh --size mini --vocab-size 100 --config mini
# With so little text, each of 100 pieces is seen often enough to be learned.
base: small

# Five hours are soon learned by heart, so there is more regularisation than model.
model: sc_ctc
inter-layers: [4, 8]
cr-ctc: true
attention-dim: 192
feedforward-dim: 768
cnn-module-kernel: 15
subsampling-channels: 64
dropout: 0.15
weight-decay: 0.1

# About 8,000 steps. Launching kernels bounds them, so a smaller batch would be no faster.
num-epochs: 120
max-duration: 300
num-buckets: 12
num-workers: 8
lr: 0.002
warmup-steps: 800
valid-every-n-epochs: 10
save-every-n-epochs: 10
