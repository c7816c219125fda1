# What --encoder zipformer changes in large. This is icefall's large size, of 147M parameters.
#
# This is not icefall's recipe: it trains CTC with large's AdamW and cosine schedule, and has neither
# ScaledAdam, Eden, Balancer nor Whiten. For those, give these sizes to zipformer/train.py.
base: large
encoder: zipformer
num-encoder-layers: 2,2,4,5,4,2
feedforward-dim: 512,768,1536,2048,1536,768
encoder-dim: 192,256,512,768,512,256
encoder-unmasked-dim: 192,192,256,320,256,192
cnn-module-kernel: 31,31,15,15,15,31
att-rate: 0
