#!/usr/bin/env python3
"""Train a CTC model on the Free Spoken Digit Dataset. The same command resumes an unfinished run.

./train.py --config tiny
"""

from asr_datamodule import FsddAsrDataModule

from nunatak.recipe.asr import train_main

if __name__ == "__main__":
    train_main(FsddAsrDataModule, __doc__)
