"""Reads references and hypotheses, in the forms in which corpora and recognisers write them."""
