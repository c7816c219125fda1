#!/usr/bin/env python3
"""Train an ASR model on your own corpus. The same command resumes an unfinished run.

./train.py --config tiny
"""

from __future__ import annotations  # keeps torch out of --help

from asr_datamodule import CustomAsrDataModule

import nunatak

# Dataclasses of your own flags. See docs/changing-a-recipe.md.
OPTIONS: list[type] = []


def build(run: nunatak.Run) -> nunatak.Trainer:
    """Each statement is yours to change. egs/librispeech/ASR/train.py explains them."""
    corpus = nunatak.AsrCorpus(run)
    encoder = nunatak.make_encoder(run, corpus.features)
    task = nunatak.AsrTask(
        encoder,
        tokenizers=corpus.tokenizers(encoder),
        features=corpus.features,
        heads=run[nunatak.HeadsConfig],
        loss=run[nunatak.LossConfig],
        metric=corpus.metric,
    )
    data = nunatak.PlannedData(
        corpus.train_sources(), corpus.valid_cuts, corpus.transforms(), task, run
    )
    nunatak.initialize(task, data, run)
    optimizer = nunatak.make_optimizer(task, run[nunatak.OptimizerConfig])
    schedule = nunatak.Schedule(run[nunatak.ScheduleConfig])
    return nunatak.Trainer(task, data, optimizer, schedule, run)


if __name__ == "__main__":
    nunatak.train_main(CustomAsrDataModule, __doc__, build=build, options=OPTIONS)
