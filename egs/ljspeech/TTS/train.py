#!/usr/bin/env python3
"""Train Transformer TTS on LJSpeech. The same command resumes an unfinished run.

./train.py --config large --world-size 4
"""

from tts_datamodule import LJSpeechTtsDataModule

from nunatak.recipe.tts import train_main

if __name__ == "__main__":
    train_main(LJSpeechTtsDataModule, __doc__)
