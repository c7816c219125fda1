# The defaults of icefall's zipformer/train.py. The scripts in a recipe's zipformer/ start from it.
base: medium
num-epochs: 30
max-duration: 200
num-workers: 2
save-every-n: 4000
keep-last-k: 30
average-period: 200
join-seconds: 0
tail-frames: 0

# icefall stores each cut at three speeds, so its epoch is three of ours.
passes-per-epoch: 3
lr-epochs: 3.5
