#!/usr/bin/env python3
"""Runs ../decode.py with the defaults of icefall's zipformer/decode.py, for a transducer."""

from nunatak.recipe.icefall import scripts

if __name__ == "__main__":
    scripts.decode(__file__, default_method="greedy_search")
