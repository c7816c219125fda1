# What differs from shared/conf/tiny.yaml for a corpus of your own.
base: tiny
num-epochs: 20
max-duration: 30
spec-aug-freq-width: 15
spec-aug-time-share: 0.15

if model or encoder is deepspeech:
  num-epochs: 30
