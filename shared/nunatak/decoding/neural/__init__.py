"""Neural language models in decoding: n-best rescoring, shallow fusion and LODR."""
