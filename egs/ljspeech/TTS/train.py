#!/usr/bin/env python3
"""Train Transformer TTS on LJSpeech. The same command resumes an unfinished run.

./train.py --config large --world-size 4
"""

from __future__ import annotations  # keeps torch out of --help

from tts_datamodule import LJSpeechTtsDataModule

import nunatak

# List dataclasses of your own flags here. docs/changing-a-recipe.md shows how to change each part.
OPTIONS: list[type] = []


def build(run: nunatak.Run) -> nunatak.Trainer:
    """Assemble the run, on every rank. `run[SomeConfig]` holds the values of a group of flags."""
    corpus = nunatak.TtsCorpus(run)

    # The task holds the model and computes the losses. Subclass it to change them.
    task = nunatak.TtsTask(
        config=run[nunatak.TtsModelConfig],
        tokenizer=corpus.tokenizer,
        features=corpus.features,
        text=corpus.text,
        loss=run[nunatak.TtsLossConfig],
    )

    # No augmentation, because the features are the model's targets.
    data = nunatak.PlannedData(corpus.train_sources(), corpus.valid_cuts, [], task, run)
    nunatak.initialize(task, data, run)  # Fits the CMVN statistics.

    # Any torch optimiser works here. The schedule multiplies each parameter group's learning rate.
    optimizer = nunatak.make_optimizer(task, run[nunatak.OptimizerConfig])
    schedule = nunatak.Schedule(run[nunatak.ScheduleConfig])
    return nunatak.Trainer(task, data, optimizer, schedule, run)


if __name__ == "__main__":
    nunatak.train_main(LJSpeechTtsDataModule, __doc__, build=build, options=OPTIONS)
