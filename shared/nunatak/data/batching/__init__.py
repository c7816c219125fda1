"""From prepared cuts to augmented, padded batches, by a plan that every rank can compute."""
