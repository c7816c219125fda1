# What differs from shared/conf/tiny-deepspeech.yaml for the spoken digits.
base: tiny-deepspeech
num-epochs: 30
