"""Recordings of any length to text, word times and subtitles."""
