# icefall's medium Zipformer: 64M parameters with a CTC output on 500 tokens.
encoder: zipformer
num-encoder-layers: 2,2,3,4,3,2
feedforward-dim: 512,768,1024,1536,1024,768
encoder-dim: 192,256,384,512,384,256
encoder-unmasked-dim: 192,192,256,256,256,192

num-epochs: 50
max-duration: 600
num-workers: 8

# This is how icefall trains it. Its epoch is three of ours, and its --lr-epochs is 3.5.
optimizer: scaled-adam
schedule: eden
warmup-steps: 500
warmup-start: 0.1
lr-epochs: 10.5
grad-clip: 0
ref-duration: 600
