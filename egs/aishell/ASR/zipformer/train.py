#!/usr/bin/env python3
"""Runs ../train.py with the defaults of icefall's zipformer/train.py."""

from nunatak.recipe.icefall import scripts

if __name__ == "__main__":
    scripts.train(__file__)
