"""Corpora, text, features, augmentation, the batch plan and the loader."""
