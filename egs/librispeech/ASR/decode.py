#!/usr/bin/env python3
"""Decode and score the dev and test sets of LibriSpeech.

./decode.py --epoch 10 --avg 3
"""

from asr_datamodule import LibriSpeechAsrDataModule
from train import OPTIONS

import nunatak

if __name__ == "__main__":
    nunatak.decode_main(LibriSpeechAsrDataModule, __doc__, train_options=OPTIONS)
