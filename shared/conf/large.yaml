# A Conformer with an attention decoder, as wide and as deep as that of icefall's conformer_ctc.
#
# This is not icefall's recipe. It differs in these ways:
# - It trains with AdamW and a cosine schedule, against Adam with Noam and 80,000 warm-up steps.
# - It makes 60 passes over the audio, against icefall's 234 (78 epochs at three speeds).
# - Its att-rate is 0.7, against 0.8.
# - Its layers are this project's Conformer, with rotary positions and no BatchNorm.
# - It mixes in noise only if MUSAN is prepared.
encoder: conformer
attention-dim: 512
nhead: 8
feedforward-dim: 2048
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 6
att-rate: 0.7

optimizer: adamw
lr: 0.001
schedule: cosine
warmup-steps: 10000

num-epochs: 60
max-duration: 500
num-workers: 8

# The paper's large size, as a CTC model.
if encoder is fastconformer:
  num-encoder-layers: 17
  cnn-module-kernel: 9
  att-rate: 0

# icefall's large size, of 147M parameters, as a CTC model under the optimiser above. For icefall's
# ScaledAdam, Eden, Balancer and Whiten, give these sizes to zipformer/train.py.
if encoder is zipformer:
  num-encoder-layers: 2,2,4,5,4,2
  feedforward-dim: 512,768,1536,2048,1536,768
  encoder-dim: 192,256,512,768,512,256
  encoder-unmasked-dim: 192,192,256,320,256,192
  cnn-module-kernel: 31,31,15,15,15,31
  att-rate: 0
