"""Using a trained model: transcription, streaming, forced alignment, synthesis and export."""
