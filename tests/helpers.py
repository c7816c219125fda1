"""Running the product as a user does, and small corpora to run it on."""

import gzip
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

import warm_start
from nunatak.files import read_records
from nunatak.prepare.demo import append_line, demo_utterances
from nunatak.runtime.checkpoints.file import load_checkpoint, numbered_checkpoints

ROOT = Path(__file__).parents[1]
RECIPE = ROOT / "egs/librispeech/ASR"
MICRO = ROOT / "tests/conf/micro.yaml"  # a model that takes a step in milliseconds
WORDS = ["APPLE", "RIVER", "MOUNTAIN", "YELLOW", "SEVEN", "CHICKEN", "OPEN", "SUGAR"]
PART_NAMES = {"train": "train-clean-5", "dev": "dev-clean-2", "test": "test-clean"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
NUNATAK = [sys.executable, "-m", "nunatak"]
STARTED = []  # processes to end after a test, in case it failed before they did


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **{name: str(value) for name, value in extra.items()}}


def start(*command, env=None, warm=False, **options):
    """Start a process. `finish` returns its stdout and stderr, interleaved.

    With `warm`, its Python processes are forked from a server that has imported torch, which saves
    3 s each. A test of signals, process ids or start-up needs the real process.
    """
    env = environment(**(env or {}))
    process = subprocess.Popen(
        [str(word) for word in command],
        env=warm_start.environment(env) if warm else env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    STARTED.append(process)
    return process


def finish(process, status=0, timeout=300):
    """Wait, and check the exit status. `status=None` takes any failure."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def run(*command, warm=True, **options):
    return finish(start(*command, warm=warm, **options))


def refused(*command, warm=True, **options):
    """The output of a command that must fail with a message and no traceback."""
    output = finish(start(*command, warm=warm, **options), status=None)
    assert "Traceback" not in output and "error: " in output, output
    return output


def train_flags(work, *flags):
    """A flag that a test names again replaces the earlier one, since train.py refuses repeats."""
    groups = []
    for word in map(str, ("--work-dir", work, "--config", MICRO, *flags)):
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    last = {group[0].partition("=")[0]: group for group in groups}
    return [word for group in last.values() for word in group]


def train_command(work, *flags):
    return [sys.executable, RECIPE / "train.py", *train_flags(work, *flags)]


def keep_one_dev_cut(work):
    (dev,) = work.glob("data/fbank/*_cuts_[dv]*.jsonl.gz")  # dev or valid
    dev.write_bytes(gzip.compress(gzip.decompress(dev.read_bytes()).splitlines()[0]))


def decode_command(work, *flags):
    return [sys.executable, RECIPE / "decode.py", "--work-dir", work, *flags]


def librispeech():
    from nunatak.recipe.find import load_datamodule

    return load_datamodule(RECIPE)


def run_main(main, argv, recipe=RECIPE, **keywords):
    """A recipe's script in this process, which saves its start-up. Returns 0 or the error."""
    from nunatak.recipe.find import load_build, load_datamodule

    if main.__name__ == "train_main":
        keywords.setdefault("build", load_build(recipe))
    try:
        main(load_datamodule(recipe), None, [str(word) for word in argv], **keywords)
    except SystemExit as end:
        return end.code


def train_here(work, *flags, **keywords):
    from nunatak.recipe.scripts import train_main

    return run_main(train_main, train_flags(work, *flags), **keywords)


def decode_here(work, *flags):
    from nunatak.recipe.scripts import decode_main

    return run_main(decode_main, ["--work-dir", work, *flags])


def write_librispeech(folder, **sizes):
    """Synthetic speech in LibriSpeech's layout, with `sizes` utterances for each split."""
    for utterance in demo_utterances("en-us", WORDS, sizes=sizes):
        chapter = folder / PART_NAMES[utterance.part] / str(utterance.speaker) / "1"
        name = f"{utterance.speaker}-1-{utterance.number:04}"
        utterance.save(chapter / f"{name}.flac")
        append_line(
            chapter / f"{utterance.speaker}-1.trans.txt", " ".join([name, *utterance.words])
        )
    return folder


def last_checkpoint(exp):
    return load_checkpoint(list(numbered_checkpoints(exp, "checkpoint").values())[-1])


def same_weights(first_exp, second_exp):
    first, second = (last_checkpoint(exp) for exp in (first_exp, second_exp))
    weights = first["model"]
    same_step = first["step"] == second["step"]
    return same_step and all(torch.equal(weights[k], second["model"][k]) for k in weights)


def cuts_by_epoch(exp):
    """The ids that all ranks logged, in the order of the steps."""
    records = [r for path in sorted(exp.glob("cuts-rank-*.jsonl")) for r in read_records(path)]
    epochs = {}
    for record in sorted(records, key=lambda record: record["step"]):
        epochs.setdefault(record["epoch"], []).extend(record["ids"])
    return epochs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, *processes, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
