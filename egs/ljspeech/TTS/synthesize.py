#!/usr/bin/env python3
"""Synthesise a text, a file of lines, or else the held-out sentences of LJSpeech.

./synthesize.py --text "Happy yellow monkey." --output speech.wav
"""

from train import OPTIONS
from tts_datamodule import LJSpeechTtsDataModule

import nunatak

if __name__ == "__main__":
    nunatak.synthesize_main(LJSpeechTtsDataModule, __doc__, train_options=OPTIONS)
