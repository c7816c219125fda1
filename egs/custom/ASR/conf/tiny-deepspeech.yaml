# What differs from shared/conf/tiny-deepspeech.yaml for a corpus of your own.
base: tiny-deepspeech
num-epochs: 30
