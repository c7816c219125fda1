# What differs from shared/conf/small.yaml for a corpus of your own.
base: small
num-epochs: 40
max-duration: 100
num-workers: 2
warmup-steps: 1000
