# What differs from shared/conf/small.yaml for the spoken digits.
base: small
num-epochs: 40
max-duration: 40
num-workers: 2
warmup-steps: 300
