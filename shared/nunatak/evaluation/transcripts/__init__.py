"""Readers for references and hypotheses, in the formats of common corpora and toolkits."""
