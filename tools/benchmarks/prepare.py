#!/usr/bin/env python3
"""Measure the CPU time of stage 1: on one long recording in several formats, or on a corpus.

tools/benchmarks/prepare.py --speech clip.wav
tools/benchmarks/prepare.py --corpus-dir LibriSpeech --recipe librispeech --peer ../old
"""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option, parse_flags
from nunatak.errors import UserError, report_errors

ROOT = Path(__file__).parents[2]
SEGMENT_SECONDS = 5
ENCODERS = {"wav": [], "m4a": ["-aac_coder", "fast"], "mp3": ["-compression_level", "9"]}


@dataclass(frozen=True)
class Options:
    """What to measure."""

    speech: Path | None = option(None, "Clip that ffmpeg loops into one long recording.")
    minutes: tuple[int, ...] = option((8, 80), "Durations of that recording, in minutes.")
    sample_rate: int = option(44100, "Sample rate of that recording.")
    channels: int = option(2, "Number of channels in that recording.")
    corpus_dir: Path | None = option(None, "Corpus to prepare, here and with --peer.")
    recipe: str = option("librispeech", "Recipe that reads the corpus.")
    peer: Path | None = option(None, "Another nunatak checkout to compare with.")


def stage_1_seconds(checkout: Path, recipe: str, corpus: Path, work: Path, *flags: str) -> float:
    """Run stage 1 in one process, and return its user and system time, start-up included."""
    command = [str(checkout / "egs" / recipe / "ASR/prepare.sh"), *flags]
    command += ["--corpus-dir", str(corpus), "--work-dir", str(work)]
    command += ["--stage", "1", "--stop-stage", "1", "--num-jobs", "1"]
    environment = os.environ | {
        "NUNATAK_ROOT": str(checkout),
        "NUNATAK_PYTHON": sys.executable,
        "PYTHONPATH": str(checkout / "shared"),
        "OMP_NUM_THREADS": "1",
    }
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"stage 1 failed in {checkout}:\n{result.stderr}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_formats(options: Options, folder: Path) -> None:
    for minutes in options.minutes:
        seconds = {}
        for kind, encoder in ENCODERS.items():
            audio, table = folder / f"long.{kind}", folder / "train.csv"
            source = ["-stream_loop", "-1", "-i", str(options.speech), "-t", str(60 * minutes)]
            form = ["-ar", str(options.sample_rate), "-ac", str(options.channels), *encoder]
            subprocess.run(["ffmpeg", "-v", "error", "-y", *source, *form, audio], check=True)
            starts = range(0, 60 * minutes, SEGMENT_SECONDS)
            rows = [f"{audio},WORDS,{start},{start + SEGMENT_SECONDS}\n" for start in starts]
            table.write_text("".join(["path,text,start,end\n", *rows]))
            work = folder / f"{kind}-{minutes}"
            flags = ["--dev-share", "0", "--test-share", "0"]
            seconds[kind] = stage_1_seconds(ROOT, "custom", table, work, *flags)
            ratio = seconds[kind] / seconds["wav"]
            print(f"{minutes} min, {kind}: {seconds[kind]:.1f} s, {ratio:.2f} of WAV", flush=True)
            audio.unlink()


def compare_checkouts(corpus: Path, recipe: str, peer: Path, folder: Path) -> None:
    theirs = stage_1_seconds(peer, recipe, corpus, folder / "peer")
    ours = stage_1_seconds(ROOT, recipe, corpus, folder / "here")
    archives = [path.relative_to(folder / "peer") for path in folder.glob("peer/**/*.lca")]
    same = sum(
        (folder / "peer" / name).read_bytes() == (folder / "here" / name).read_bytes()
        for name in archives
    )
    print(f"{ours:.1f} s here, {theirs:.1f} s in {peer}: a ratio of {ours / theirs:.2f}")
    print(f"{same} of {len(archives)} feature archives are the same, byte for byte")


if __name__ == "__main__":
    with report_errors(), tempfile.TemporaryDirectory() as scratch:
        options = parse_flags([Options], __doc__)[Options]
        if options.speech and not (options.corpus_dir or options.peer):
            compare_formats(options, Path(scratch))
        elif options.corpus_dir and options.peer and not options.speech:
            corpus, peer = options.corpus_dir.resolve(), options.peer.resolve()
            compare_checkouts(corpus, options.recipe, peer, Path(scratch))
        else:
            raise UserError("give either --speech, or --corpus-dir with --peer.")
