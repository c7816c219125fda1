"""Neural language models over a recipe's tokens: an LSTM and a Transformer."""
