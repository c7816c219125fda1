"""Judging labels, hypotheses and runs: what `nunatak audit`, `score` and `compare` do."""
