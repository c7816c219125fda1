# What differs from shared/conf/large.yaml for AISHELL.
base: large
nhead: 4
