#!/usr/bin/env python3
"""Decode and score the dev and test sets of MLS.

./decode.py --epoch 10 --avg 3 --metric cer
"""

from asr_datamodule import MlsAsrDataModule
from train import OPTIONS

import nunatak

if __name__ == "__main__":
    nunatak.decode_main(MlsAsrDataModule, __doc__, train_options=OPTIONS)
