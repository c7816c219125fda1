#!/usr/bin/env python3
"""Train an ASR model on LibriSpeech. The same command resumes an unfinished run.

./train.py --config large --world-size 4
"""

from __future__ import annotations  # keeps torch out of --help

from asr_datamodule import LibriSpeechAsrDataModule

import nunatak

# List dataclasses of your own flags here. docs/changing-a-recipe.md shows how to change each part.
OPTIONS: list[type] = []


def build(run: nunatak.Run) -> nunatak.Trainer:
    """Assemble the run, on every rank. `run[SomeConfig]` holds the values of a group of flags."""
    corpus = nunatak.AsrCorpus(run)

    # The encoder that --encoder names. Any subclass of nunatak.Encoder can replace it.
    encoder = nunatak.make_encoder(run, corpus.features)

    # The task puts the heads on the encoder and computes the losses. Subclass it to change them.
    task = nunatak.AsrTask(
        encoder,
        tokenizers=corpus.tokenizers(encoder),
        features=corpus.features,
        heads=run[nunatak.HeadsConfig],
        loss=run[nunatak.LossConfig],
        metric=corpus.metric,
    )

    # asr_datamodule.py chooses the cuts, and lists the transforms that augment them.
    data = nunatak.PlannedData(
        corpus.train_sources(), corpus.valid_cuts, corpus.transforms(), task, run
    )
    nunatak.initialize(task, data, run)  # Fits the CMVN statistics, or loads --init-from.

    # Any torch optimiser works here. The schedule multiplies each parameter group's learning rate.
    optimizer = nunatak.make_optimizer(task, run[nunatak.OptimizerConfig])
    schedule = nunatak.Schedule(run[nunatak.ScheduleConfig])
    return nunatak.Trainer(task, data, optimizer, schedule, run)


if __name__ == "__main__":
    nunatak.train_main(LibriSpeechAsrDataModule, __doc__, build=build, options=OPTIONS)
