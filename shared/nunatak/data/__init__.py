"""Corpora on disk: the recipe's contract, manifests, their index, batching and the work folder."""
