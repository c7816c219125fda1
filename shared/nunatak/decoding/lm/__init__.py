"""N-gram language models: reading, training, matching to tokens and scoring."""
