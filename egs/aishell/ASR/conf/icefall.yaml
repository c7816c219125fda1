# What differs from shared/conf/icefall.yaml for AISHELL.
base: icefall
warmup-start: 0.5
