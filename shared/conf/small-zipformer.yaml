# What --encoder zipformer changes in small. This is icefall's small size, of 22M parameters.
base: small
encoder: zipformer
num-encoder-layers: 2,2,2,2,2,2
feedforward-dim: 512,768,768,768,768,768
encoder-dim: 192,256,256,256,256,256
encoder-unmasked-dim: 192,192,192,192,192,192
cnn-module-kernel: 31,31,15,15,15,31
