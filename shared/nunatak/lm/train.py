"""Training a Kneser-Ney n-gram model with kaldingram."""

import gzip
import io
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

from kaldingram.train import NgramCounts

from nunatak.errors import UserError
from nunatak.files import atomic_write
from nunatak.lm.arpa import MAX_ORDER, SENTENCE_END, SENTENCE_START, UNKNOWN_WORD

# On tiny or repetitive text the estimated discount reaches 1, which leaves nothing for what was
# seen, or nearly 0, which leaves nothing for what was not.
MIN_DISCOUNT, MAX_DISCOUNT = 0.1, 0.95

_MARKS = {SENTENCE_START, SENTENCE_END, UNKNOWN_WORD}


def train_ngram(sentences: Iterable[list[str]], order: int, arpa_path: Path) -> None:
    """Write a normalised model that includes <unk>, gzipped if the name ends in `.gz`."""
    if not 1 <= order <= MAX_ORDER:
        raise UserError(f"An n-gram order of {order} is not possible. Use 1 to {MAX_ORDER}.")
    counts = NgramCounts(order)
    for sentence in sentences:
        if line := " ".join(word for word in sentence if word and word not in _MARKS):
            counts.add_raw_counts_from_line(line)
    if not counts.counts[0]:
        raise UserError(f"{arpa_path}: the text to train on has no words. Check the text.")
    _reserve_unknown_word(counts)
    with redirect_stderr(io.StringIO()):  # kaldingram draws a progress bar for every loop
        counts.cal_discounting_constants()
        counts.d[1:] = [min(max(d, MIN_DISCOUNT), MAX_DISCOUNT) for d in counts.d[1:]]
        counts.cal_f()
        counts.cal_bow()
        _write(counts, arpa_path)


def _reserve_unknown_word(counts: NgramCounts) -> None:
    """Count <unk> once for each word that was seen once, which is the Good-Turing estimate.

    A history that every word has followed then still has a word to back off to.
    """
    unigrams = counts.counts[0][()]
    singletons = sum(n == 1 for word, n in unigrams.word_to_count.items() if word not in _MARKS)
    for context in range(max(singletons, 1)):  # Kneser-Ney counts distinct contexts
        unigrams.add_count(UNKNOWN_WORD, context, 1)
    # <s> is never predicted, but a model of order 1 would give it a share.
    unigrams.total_count -= unigrams.word_to_count[SENTENCE_START]
    unigrams.word_to_count[SENTENCE_START] = 0


def _write(counts: NgramCounts, path: Path) -> None:
    with (
        atomic_write(path) as file,
        gzip.GzipFile("", "wb", 6, file, 0) if path.suffix == ".gz" else nullcontext(file) as raw,
    ):
        text = io.TextIOWrapper(raw, "utf-8", newline="\n")
        counts.print_as_arpa(text)
        text.detach()  # flushes, and leaves the file open for `atomic_write` to sync
