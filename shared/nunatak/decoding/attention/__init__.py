"""Decoding and rescoring with an attention decoder."""
