"""Whisper with its own decoder (Radford et al., 2022). Modules are named as on Hugging Face."""
