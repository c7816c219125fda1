"""Tasks turn a model and a batch into named losses and their counts."""
