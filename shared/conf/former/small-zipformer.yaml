# Stored configs and commands may use this name for --config small --encoder zipformer.
base: small
encoder: zipformer
