"""Writing, reading, choosing and averaging checkpoints."""
