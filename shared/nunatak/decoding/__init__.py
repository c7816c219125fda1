"""Searches, language models, scoring and reports."""
