#!/usr/bin/env python3
"""Train a CTC model on AISHELL-1. The same command resumes an unfinished run.

./train.py --config large --world-size 4
"""

from asr_datamodule import AishellAsrDataModule

from nunatak.recipe.asr import train_main

if __name__ == "__main__":
    train_main(AishellAsrDataModule, __doc__)
