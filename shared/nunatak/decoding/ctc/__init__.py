"""Searches over CTC outputs, and the times of their words."""
