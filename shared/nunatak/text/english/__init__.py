"""English text normalisation for TTS and for scoring."""
