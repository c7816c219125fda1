"""The networks of text-to-speech."""
