"""Decoding with Whisper's own decoder."""
