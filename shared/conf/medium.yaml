# A Zipformer of icefall's medium size: 64M parameters with a CTC output on 500 tokens.
#
# This is not icefall's recipe, for which see icefall.yaml. It differs in these ways:
# - It trains CTC, where icefall trains a transducer.
# - It makes 50 passes over the audio, against icefall's 90. On icefall's three-speed data/, 150.
# - It has no Balancer, no Whiten, and no dropout before the CTC output.
# - It mixes in noise only if MUSAN is prepared, and takes whichever pieces stage 2 made.
# - It computes in bf16. A causal model trains on joined cuts and on its tail.
encoder: zipformer
num-encoder-layers: 2,2,3,4,3,2
feedforward-dim: 512,768,1024,1536,1024,768
encoder-dim: 192,256,384,512,384,256
encoder-unmasked-dim: 192,192,256,256,256,192

num-epochs: 50
max-duration: 600
num-workers: 8

# The optimiser and the schedule are icefall's. Its --lr-epochs is 3.5 epochs of three passes.
optimizer: scaled-adam
lr: 0.045
schedule: eden
warmup-steps: 500
warmup-start: 0.1
lr-passes: 10.5
grad-clip: 0
ref-duration: 600
