# The defaults of icefall's zipformer/train.py. The scripts in a recipe's zipformer/ start from it.
# docs/from-icefall.md lists what still differs.
base: medium
num-epochs: 30
max-duration: 200
num-workers: 2
save-every-n: 4000
keep-last-k: 30
average-period: 200
precision: fp32
join-seconds: 0

piece-model: unigram
enable-musan: true
spec-aug-style: lhotse
balancers: true
ctc-dropout: 0.1

# icefall pads a causal model's input by 0.3 s when it decodes, and not when it trains.
tail-frames: 15
train-on-tail: false

# icefall stores each cut at three speeds, so its epoch is three passes over the audio.
passes-per-epoch: 3
