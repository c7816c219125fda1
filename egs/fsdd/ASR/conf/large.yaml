# What differs from shared/conf/large.yaml for the spoken digits.
base: large
nhead: 4
num-epochs: 40
max-duration: 40
num-workers: 2
warmup-steps: 300
