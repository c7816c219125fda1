"""Importing the checkpoints of icefall. `checkpoint` is the way in."""
