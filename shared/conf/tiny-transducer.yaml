# What --use-transducer true changes in tiny.
base: tiny
use-transducer: true
decoder-dim: 96
joiner-dim: 96
transducer-warmup-steps: 200
rnnt-type: modified # On the regular lattice, a small model drops a word that is said twice.
