#!/usr/bin/env python3
"""Benchmark stage 2 and n-gram LM loading on generated transcripts. Linux only.

Words are drawn independently from a table of word counts. Such text has more distinct n-grams than
real text of its length, so it costs more. Each step runs in a process of its own.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nunatak.config import option, parse_flags
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.decoding.lm.arpa import count_ngrams
from nunatak.errors import UserError, report_errors
from nunatak.files import read_lines
from nunatak.prepare.manifests import write_manifest

LOCAL = Path(__file__).resolve().parents[2] / "local"
SENTENCE_WORDS = (5, 40)
# What a decode does for its language model: it loads the tables, and hashes the file for its label.
LOAD = """
import sys, time
from pathlib import Path
from nunatak.files import content_hash
from nunatak.decoding.lm.model import LanguageModel
from nunatak.text.tokenizer.loading import load_tokenizer
arpa, tokenizer = Path(sys.argv[1]), load_tokenizer(Path(sys.argv[2]))
started = time.process_time()
LanguageModel(arpa, tokenizer)
loaded = time.process_time()
content_hash(arpa)
print(f"loaded in {loaded - started:.2f} CPU s, labelled in {time.process_time() - loaded:.2f}")
"""


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    word_counts: Path | None = option(
        None, "Unigram counts to sample from: a word and its count on each line."
    )
    words: tuple[int, ...] = option(
        (1_000_000,), "Sizes of the generated texts, in words.", at_least=1000
    )
    units: Literal["char", "bpe"] = option("bpe", "Token type: characters or word pieces.")
    lm_order: int = option(3, "N-gram order.", at_least=1)
    load: bool = option(True, "Also time loading the LM, with a cold and a warm cache.")
    work_dir: Path | None = option(None, "Keep each size's LM in this folder's WORDS/data/lm.")


def sentences(word_counts: Path, total: int) -> Iterator[str]:
    rows = [line.split() for _, line in read_lines(word_counts)]
    vocabulary = np.array([word.upper() for word, _ in rows], object)
    thresholds = np.cumsum([int(count) for _, count in rows])
    rng = np.random.default_rng(0)
    while total:
        length = min(total, int(rng.integers(*SENTENCE_WORDS)))
        draws = rng.integers(thresholds[-1], size=length)
        yield " ".join(vocabulary[np.searchsorted(thresholds, draws, side="right")])
        total -= length


def measure(name: str, arguments: list[str | Path], cache: Path) -> None:
    """Run Python with these arguments, and print what it cost and the last line that it wrote."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, "XDG_CACHE_HOME": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = list(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"{name} failed:\n{''.join(lines)}")
    seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(f"  {name:14}{seconds:7.1f} CPU s{gigabytes:6.2f} GB   {lines[-1].strip()}", flush=True)


def benchmark(options: Options, word_counts: Path, words: int, work: WorkDir) -> None:
    cuts = (
        {"id": str(number), "duration": 1.0, "supervisions": [{"text": text}]}
        for number, text in enumerate(sentences(word_counts, words))
    )
    write_manifest(Manifests(work.fbank, "librispeech").path("train-clean-100"), cuts)
    print(f"{words:,} words")
    place: list[str | Path] = ["--recipe", "librispeech", "--work-dir", work.root]
    cache, order = work.root / "cache", str(options.lm_order)
    measure("tokens", [LOCAL / "train_tokenizer.py", *place, "--units", options.units], cache)
    measure("LM and graph", [LOCAL / "prepare_lm.py", *place, "--lm-order", order], cache)
    arpa = work.data / "lm" / f"{order}-gram.arpa"
    graph = "a graph" if any(work.lang_dir().glob("HLG-*")) else "no graph"
    print(f"  {count_ngrams(arpa):,} n-grams, {arpa.stat().st_size / 1e6:.0f} MB, {graph}")
    if options.load:
        for name in ("first load", "second load"):
            measure(name, ["-c", LOAD, arpa, work.lang_dir()], cache)


def main() -> None:
    options = parse_flags([Options], __doc__)[Options]
    if options.word_counts is None:
        raise UserError("give --word-counts FILE, with a word and its count on each line.")
    for words in options.words:
        with tempfile.TemporaryDirectory() as folder:
            root = options.work_dir / str(words) if options.work_dir else Path(folder)
            benchmark(options, options.word_counts, words, WorkDir(root))


if __name__ == "__main__":
    with report_errors():
        main()
