"""Stages 0 and 1: from a corpus as it lies on disk to lhotse manifests and stored features."""
