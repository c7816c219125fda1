"""Reading audio, and computing its features."""
