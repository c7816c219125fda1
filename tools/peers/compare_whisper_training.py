#!/usr/bin/env python3
"""Benchmark Whisper's fine-tuning on a CPU, against transformers' Seq2SeqTrainer.

nunatak's trainer takes some steps with its defaults, but no augmentation. Seq2SeqTrainer then gets
the same batches and tokens, with the same layers frozen, in fp32 with AdamW and gradient clipping.
Its features are computed beforehand, as its guides do. Our time includes reading the audio.
Needs transformers and accelerate.
"""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stopwatch import Stopwatch
from torch.nn.utils.rnn import pad_sequence

import nunatak
from nunatak.config import option, parse_flags
from nunatak.data.cuts import Cut, load_samples, written_text
from nunatak.data.workdir import WorkDir
from nunatak.dist import Placement
from nunatak.errors import UserError, report_errors
from nunatak.files import read_records
from nunatak.models.pretrained.hub_files import hub_name
from nunatak.recipe.find import DEFAULT_RECIPE, find_recipe, load_datamodule, recipe_of
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.ranks.group import Group

RATE = 16000
NO_LOSS = -100  # transformers' label for padding


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    work_dir: Path = option(Path(), "A prepared corpus.")
    init_from: Path = option(Path("openai/whisper-tiny"), "Hugging Face name or folder.")
    max_seconds: float = option(30.0, "Take only clips up to this length.", at_least=1, at_most=30)
    batch_size: int | None = option(None, "Clips per batch (default: as in train.py).", at_least=1)
    steps: int = option(10, "Timed steps in each round, after an untimed one.", at_least=1)
    rounds: int = option(2, "Turns of each trainer, each time on other batches.", at_least=1)
    threads: int = option(1, "CPU threads of each trainer.", at_least=1)


class Enough(Exception):
    """Ends our run before it saves a checkpoint."""


class StepTimer:
    """Times the steps after the first. It is a hook of our trainer."""

    def __init__(self, watch: Stopwatch, steps: int) -> None:
        self._watch, self._steps, self._done = watch, steps, 0

    def count_step(self) -> None:
        self._done += 1
        if self._done == 1:
            self._watch.start()
        elif self._done == 1 + self._steps:
            self._watch.stop()

    def after_step(self, task: Any, skipped: torch.Tensor) -> None:
        if skipped:
            raise UserError("a step had a non-finite gradient, so its time means nothing.")
        self.count_step()
        if self._done > 1 + self._steps:  # By now the last timed step's cuts are logged.
            raise Enough

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def ours(options: Options, seed: int, watch: Stopwatch, exp: Path) -> tuple[Any, list[Any], Path]:
    """Train. Returns the task, each step's cuts, and the folder of their manifest."""
    module = load_datamodule(recipe_of(WorkDir(options.work_dir)) or find_recipe(DEFAULT_RECIPE))
    flags = {
        "work-dir": options.work_dir,
        "exp-dir": exp,
        "init-from": options.init_from,
        "max-steps": options.steps + 2,
        "seed": seed,
        "batch-size": options.batch_size,
        **dict.fromkeys(("num-workers", "save-every-n-epochs"), 0),
        "log-cut-ids": "true",
    }
    argv = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    group, indexes = Group(Placement(), torch.device("cpu")), []

    def build(run: nunatak.Run) -> nunatak.Trainer:
        corpus = nunatak.AsrCorpus(run)
        encoder = nunatak.make_encoder(run, corpus.features)
        configs = run[nunatak.HeadsConfig], run[nunatak.LossConfig]
        task = nunatak.AsrTask(encoder, corpus.tokenizers(encoder), corpus.features, *configs)
        [source] = corpus.train_sources()
        indexes.append(source.cuts.select(source.cuts.frames <= 100 * options.max_seconds))
        data = nunatak.PlannedData([source._replace(cuts=indexes[0])], None, [], task, run)
        nunatak.initialize(task, data, run)
        optimizer = nunatak.make_optimizer(task, run[nunatak.OptimizerConfig])
        schedule = nunatak.Schedule(run[nunatak.ScheduleConfig])
        hooks = {"timer": StepTimer(watch, options.steps)}
        return nunatak.Trainer(task, data, optimizer, schedule, run, hooks)

    trainer = build_trainer(make_run(module, *parse_train_flags(module, None, argv), group), build)
    with suppress(Enough):
        trainer.run()
    cuts = {cut["id"]: cut for cut in map(indexes[0].__getitem__, range(len(indexes[0])))}
    steps = [[cuts[i] for i in step["ids"]] for step in read_records(exp / "cuts-rank-0.jsonl")]
    return trainer.task, steps, indexes[0].folder_of(0)


def padded_batch(task: Any, extractor: Any, cuts: list[Cut], folder: Path) -> dict[str, Any]:
    tokenizer, labels = task.tokenizer, []
    for cut in cuts:
        language, *text = tokenizer.encode(written_text(cut))
        told = [language, tokenizer.transcribe_id] if tokenizer.is_multilingual else []
        labels.append(torch.tensor([*told, tokenizer.no_timestamps_id, *text, tokenizer.eos_id]))
    clips = [load_samples(cut, folder, RATE) for cut in cuts]
    features = extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    return {"input_features": features, "labels": pad_sequence(labels, True, NO_LOSS)}


def theirs(
    options: Options, task: Any, steps: list[list[Cut]], folder: Path, watch: Stopwatch, out: Path
) -> int:
    """Train on the cuts of `steps`, and return the number of trained parameters."""
    import transformers

    transformers.logging.set_verbosity_error()
    name, timer = hub_name(options.init_from) or options.init_from, StepTimer(watch, options.steps)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    model: Any = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype="float32")
    trained = {key for key, tensor in task.model.named_parameters() if tensor.requires_grad}
    for key, tensor in model.named_parameters():
        tensor.requires_grad_(key.removeprefix("model.") in trained)

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.count_step()

    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir=str(out),
        use_cpu=True,
        max_steps=len(steps),
        learning_rate=1e-5,
        per_device_train_batch_size=1,  # Each item is a whole batch.
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    batches: Any = [padded_batch(task, extractor, cuts, folder) for cuts in steps]
    transformers.Seq2SeqTrainer(
        model, arguments, lambda items: items[0], batches, callbacks=[Callback()]
    ).train()
    return trained_parameters(model)


def trained_parameters(model: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    torch.set_num_threads(options.threads)
    watches, seconds = {"nunatak": Stopwatch(), "Seq2SeqTrainer": Stopwatch()}, []
    for seed in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            task, steps, folder = ours(options, seed, watches["nunatak"], Path(scratch, "exp"))
            count = theirs(options, task, steps, folder, watches["Seq2SeqTrainer"], Path(scratch))
        if count != trained_parameters(task.model):
            raise UserError("the two trained other parameters, so their speeds do not compare.")
        seconds += [cut["duration"] for cuts in steps[1:] for cut in cuts]
    print(
        f"{options.rounds * options.steps} steps, {len(seconds)} clips of {np.mean(seconds):.1f} s "
        f"on average; {count / 1e6:.1f}M trained parameters; threads: {torch.get_num_threads()}"
    )
    print(f"{'':16}{Stopwatch.HEADER}")
    for name, watch in watches.items():
        print(f"{name:16}{watch.row(sum(seconds), watches['nunatak'])}")


if __name__ == "__main__":
    with report_errors():
        main()
