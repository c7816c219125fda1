"""Text rules, tokenizers and error rates."""
