# What differs from shared/conf/tiny.yaml for AISHELL.
base: tiny
num-epochs: 8
max-duration: 30
