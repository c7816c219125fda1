"""N-gram language models and hotwords, in the form in which a beam search consults them."""
