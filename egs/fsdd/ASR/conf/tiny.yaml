# What differs from shared/conf/tiny.yaml for the spoken digits.
base: tiny
num-epochs: 20
max-duration: 16
spec-aug-freq-width: 15
spec-aug-time-share: 0.15

if model or encoder is deepspeech:
  num-epochs: 30
