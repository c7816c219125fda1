#!/usr/bin/env python3
"""Decode and score the dev and test sets of the Free Spoken Digit Dataset.

./decode.py --epoch 10 --avg 3
"""

from asr_datamodule import FsddAsrDataModule

from nunatak.recipe.decode import decode_main

if __name__ == "__main__":
    decode_main(FsddAsrDataModule, __doc__)
