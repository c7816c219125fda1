"""Speech synthesis with a trained TTS model."""
