"""Importers for a user's own corpus, with the format detected from the content."""
