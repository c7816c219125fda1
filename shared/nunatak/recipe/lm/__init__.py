"""`nunatak train-lm`: a language model on the tokens of any ASR recipe."""
