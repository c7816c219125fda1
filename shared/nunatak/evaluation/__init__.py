"""Measuring a model: decoding a set, tuning, scoring, comparing, auditing and reports."""
