# Stored configs and commands may use this name for --config tiny --encoder zipformer.
base: tiny
encoder: zipformer
