"""CTC prefix beam search over a whole batch at once."""
