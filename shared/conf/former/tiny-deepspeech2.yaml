# Stored configs and commands may use this name for --config tiny --model deepspeech2.
base: tiny
model: deepspeech2
