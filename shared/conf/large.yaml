# A Conformer with an attention decoder, as wide and as deep as that of icefall's conformer_ctc.
#
# This is not icefall's recipe. It differs in these ways:
# - It trains with AdamW and a cosine schedule, against Adam with Noam and 80,000 warm-up steps.
# - It makes 60 passes over the audio, against icefall's 234 (78 epochs at three speeds).
# - Its att-rate is 0.7, against 0.8.
# - Its layers are this project's Conformer, with rotary positions and no BatchNorm.
# - It mixes in noise only if MUSAN is prepared.
attention-dim: 512
nhead: 8
feedforward-dim: 2048
num-encoder-layers: 12
cnn-module-kernel: 31
num-decoder-layers: 6
att-rate: 0.7

num-epochs: 60
max-duration: 500
num-workers: 8
lr: 0.001
warmup-steps: 10000
