#!/usr/bin/env python3
"""Speak a text, a file of lines, or else the held-out sentences of LJSpeech.

./synthesize.py --text "Happy yellow monkey." --output speech.wav
"""

from tts_datamodule import LJSpeechTtsDataModule

from nunatak.recipe.synthesize import synthesize_main

if __name__ == "__main__":
    synthesize_main(LJSpeechTtsDataModule, __doc__)
