"""Corpora on disk: what a recipe says of one, its manifests, their index, and the work folder."""
