"""Encoders turn features into hidden states, on which any head can sit."""
