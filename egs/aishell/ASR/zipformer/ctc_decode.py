#!/usr/bin/env python3
"""Runs ../decode.py with the defaults of icefall's zipformer/ctc_decode.py."""

from nunatak.recipe.icefall import scripts

if __name__ == "__main__":
    scripts.decode(__file__, default_method="ctc-decoding")
