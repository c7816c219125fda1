"""Turns text into sound with a trained model."""
