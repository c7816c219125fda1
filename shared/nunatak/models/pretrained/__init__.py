"""Weights that were trained elsewhere: icefall's, Hugging Face's, and an earlier run's."""
