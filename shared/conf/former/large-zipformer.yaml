# Stored configs and commands may use this name for --config large --encoder zipformer.
base: large
encoder: zipformer
