"""English text normalisation for TTS."""
