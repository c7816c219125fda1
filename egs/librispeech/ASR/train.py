#!/usr/bin/env python3
"""Train a CTC model on LibriSpeech. The same command resumes an unfinished run.

./train.py --config large --world-size 4
"""

from asr_datamodule import LibriSpeechAsrDataModule

from nunatak.recipe.asr import train_main

if __name__ == "__main__":
    train_main(LibriSpeechAsrDataModule, __doc__)
