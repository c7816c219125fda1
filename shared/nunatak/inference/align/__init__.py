"""Forced alignment of a long recording with an imperfect transcript."""
