# What differs from shared/conf/large.yaml for a corpus of your own.
base: large
nhead: 4
num-epochs: 40
max-duration: 100
num-workers: 2
warmup-steps: 1000
