# Stored configs and commands may use this name for --config tiny --use-transducer true.
base: tiny
use-transducer: true
