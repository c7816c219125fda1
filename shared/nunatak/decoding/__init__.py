"""Searching a model's outputs for text, tuning the search, and recording the results."""
