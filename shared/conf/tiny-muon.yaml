# What --optimizer muon changes in tiny. Muon learns at a rate at which AdamW diverges.
base: tiny
optimizer: muon
lr: 0.008
