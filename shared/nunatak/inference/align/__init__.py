"""Aligns a long recording with a text that may have gaps, and passages that were never spoken."""
