"""Decoding graphs (HLG), and the searches that k2 or kaldi-decoder runs on them."""
