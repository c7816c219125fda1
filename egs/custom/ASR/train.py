#!/usr/bin/env python3
"""Train a CTC model on your own corpus. The same command resumes an unfinished run.

./train.py --config tiny
"""

from asr_datamodule import CustomAsrDataModule

from nunatak.recipe.asr import train_main

if __name__ == "__main__":
    train_main(CustomAsrDataModule, __doc__)
