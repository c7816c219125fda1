# Stored configs and commands may use this name for --config tiny --model deepspeech.
base: tiny
model: deepspeech
