"""Text normalisation, tokenizers and error rates."""
