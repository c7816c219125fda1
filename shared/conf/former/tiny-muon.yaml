# Stored configs and commands may use this name for --config tiny --optimizer muon.
base: tiny
optimizer: muon
lr: 0.008
