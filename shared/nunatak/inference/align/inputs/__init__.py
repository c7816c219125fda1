"""Finds the transcript of each recording, and reads it as words and sentences."""
