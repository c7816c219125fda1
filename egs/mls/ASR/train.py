#!/usr/bin/env python3
"""Train a CTC model on MLS. The same command resumes an unfinished run.

./train.py --config deepspeech2
"""

from asr_datamodule import MlsAsrDataModule

from nunatak.recipe.asr import train_main

if __name__ == "__main__":
    train_main(MlsAsrDataModule, __doc__)
