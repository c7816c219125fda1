"""Error rates, and result files in icefall's formats."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import kaldialign
import numpy as np

from nunatak.files import digest, write_text
from nunatak.text.alignment import EDIT_DISTANCE, Costs, Item, Pair, best_pairs
from nunatak.text.annotations import TAG
from nunatak.text.words import split_words

Metric = Literal["wer", "cer"]


def scoring_units(text: str, metric: Metric) -> list[str]:
    """A WER counts words, of which each Chinese character is one. A CER counts all characters.

    A tag such as [noise] counts once in either.
    """
    units = []
    for number, piece in enumerate(TAG.split(text)):
        if number % 2:
            units.append(piece)
        else:
            units += split_words(piece) if metric == "wer" else "".join(piece.split())
    return units


_GAP = "\0"  # icefall uses `*`, which could be a word of the text.
_RESAMPLES = 1000
_MAX_KALDI_CELLS = 4_000_000  # kaldialign is faster, but takes 4 bytes per cell.


@dataclass(frozen=True)
class Scored:
    """An utterance's reference and hypothesis, with their best alignment."""

    id: str
    reference: list[str]
    hypothesis: list[str]
    pairs: list[Pair]
    speaker: str | None = None

    @property
    def errors(self) -> int:
        return sum(ref != hyp for ref, hyp in self.pairs)


def align(
    name: str,
    reference: Sequence[Item],
    hypothesis: Sequence[Item],
    costs: Costs = EDIT_DISTANCE,
) -> Scored:
    is_plain = costs == EDIT_DISTANCE and all(isinstance(w, str) for w in (*reference, *hypothesis))
    if is_plain and len(reference) * len(hypothesis) <= _MAX_KALDI_CELLS:
        aligned = kaldialign.align(reference, hypothesis, _GAP)
        pairs = [(None if r == _GAP else r, None if h == _GAP else h) for r, h in aligned]
    else:
        pairs = best_pairs(reference, hypothesis, costs)
    return Scored(
        id=name,
        reference=[ref for ref, _ in pairs if ref is not None],
        hypothesis=[hyp for _, hyp in pairs if hyp is not None],
        pairs=pairs,
    )


def error_rate(scored: Sequence[Scored]) -> float:
    """Return the errors as a percentage of the references' length."""
    return 100 * sum(s.errors for s in scored) / max(1, sum(len(s.reference) for s in scored))


def with_speakers(scored: Sequence[Scored], speakers: Mapping[str, str]) -> list[Scored]:
    """`speakers` maps an utterance's id to its speaker, and may lack some."""
    return [replace(s, speaker=speakers.get(s.id) or None) for s in scored]


def count_speakers(scored: Sequence[Scored]) -> int | None:
    """None if no speaker is known. Otherwise, an utterance without one counts as a speaker."""
    return int(speaker_blocks(scored).max()) + 1 if any(s.speaker for s in scored) else None


def speaker_blocks(scored: Sequence[Scored]) -> np.ndarray:
    """Number each utterance by its speaker. One whose speaker is unknown has its own number."""
    numbers: dict[str | int, int] = {}
    return np.array(
        [numbers.setdefault(s.speaker or row, len(numbers)) for row, s in enumerate(scored)]
    )


def confidence_interval(scored: Sequence[Scored]) -> tuple[float, float]:
    """Return the 95 % interval of the error rate."""
    low, high = bootstrap_interval(scored, np.array([s.errors for s in scored]))
    return max(0.0, low), high


def bootstrap_interval(scored: Sequence[Scored], errors: np.ndarray) -> tuple[float, float]:
    """The 95 % interval of `errors`, a count for each utterance, per 100 reference words.

    A speaker's errors are correlated, so speakers are resampled (Liu and Peng, "Statistical
    Testing on ASR Performance via Blockwise Bootstrap", 2020). With one speaker, utterances are.
    """
    from scipy.special import ndtri, stdtrit  # Commands import this module to print their help.

    counts, blocks = np.array([errors, [len(s.reference) for s in scored]]), speaker_blocks(scored)
    if blocks.any():
        counts = np.array([np.bincount(blocks, row) for row in counts])
    size, rng = counts.shape[1], np.random.default_rng(0)
    draws = (rng.integers(size, size=size) for _ in range(_RESAMPLES))
    errors, lengths = np.array([counts.take(rows, axis=1).sum(axis=1) for rows in draws]).T
    rates = 100 * errors / np.maximum(lengths, 1)
    rate = 100 * counts[0].sum() / max(1, counts[1].sum())
    # Percentiles of few blocks lie too close together. This widens them as Student's t does.
    widening = (
        (size / (size - 1)) ** 0.5 * stdtrit(size - 1, 0.975) / ndtri(0.975) if size > 1 else 1
    )
    low, high = (rate + widening * (np.percentile(rates, [2.5, 97.5]) - rate)).tolist()
    return low, high


def interval_text(ci95: Sequence[float], speakers: int | None) -> str:
    over = {None: "", 1: " for its one speaker"}.get(speakers, f" over {speakers} speakers")
    return "95% interval {:.2f} to {:.2f}".format(*ci95) + over


def error_kinds(scored: Sequence[Scored]) -> dict[str, int]:
    wrong = [pair for utterance in scored for pair in utterance.pairs if pair[0] != pair[1]]
    return {
        "substitutions": sum(None not in pair for pair in wrong),
        "deletions": sum(hyp is None for _, hyp in wrong),
        "insertions": sum(ref is None for ref, _ in wrong),
    }


def summary(scored: Sequence[Scored], metric: Metric) -> dict[str, Any]:
    """The figures that every line of results.jsonl has."""
    return {
        "metric": metric,
        "error_rate": round(error_rate(scored), 4),
        "ci95": [round(bound, 4) for bound in confidence_interval(scored)],
        "errors": sum(utterance.errors for utterance in scored),
        "ref_length": sum(len(utterance.reference) for utterance in scored),
        "utterances": len(scored),
        "speakers": count_speakers(scored),
        "references": references_hash(scored),
    }


def references_hash(scored: Sequence[Scored]) -> str:
    return digest(sorted((utterance.id, utterance.reference) for utterance in scored))


def write_recogs(path: Path, scored: Sequence[Scored]) -> None:
    lines = (f"{s.id}:\tref={s.reference}\n{s.id}:\thyp={s.hypothesis}\n" for s in scored)
    write_text(path, "".join(lines))


def write_errors(path: Path, scored: Sequence[Scored]) -> None:
    write_text(path, "".join(f"{line}\n" for line in _error_lines(scored)))


def _marked(pairs: Sequence[Pair]) -> Iterator[str]:
    """Yield correct words as they are, and each run of errors as `(ref->hyp)`."""
    for is_correct, run in itertools.groupby(pairs, key=lambda pair: pair[0] == pair[1]):
        ref, hyp = (" ".join(filter(None, side)) or "*" for side in zip(*run, strict=True))
        yield ref if is_correct else f"({ref}->{hyp})"


def _error_lines(scored: Sequence[Scored]) -> Iterator[str]:
    counts = Counter(pair for utterance in scored for pair in utterance.pairs)
    substituted = {f"{r} -> {h}": n for (r, h), n in counts.items() if r and h and r != h}
    deleted = {r: n for (r, h), n in counts.items() if r and h is None}
    inserted = {h: n for (r, h), n in counts.items() if h and r is None}
    correct = Counter({r: n for (r, h), n in counts.items() if r and r == h})
    in_ref = Counter(word for utterance in scored for word in utterance.reference)
    in_hyp = Counter(word for utterance in scored for word in utterance.hypothesis)

    yield f"%WER = {error_rate(scored):.2f}"  # icefall says WER here for characters too.
    yield (
        f"Errors: {sum(inserted.values())} insertions, {sum(deleted.values())} deletions, "
        f"{sum(substituted.values())} substitutions, over {in_ref.total()} reference words "
        f"({correct.total()} correct)"
    )
    yield (
        "Search below for sections starting with PER-UTT DETAILS:, SUBSTITUTIONS:, DELETIONS:, "
        "INSERTIONS:, PER-WORD STATS:"
    )
    yield "\nPER-UTT DETAILS: corr or (ref->hyp)  "
    for utterance in scored:
        yield f"{utterance.id}:\t{' '.join(_marked(utterance.pairs))}"
    for title, table in (
        ("SUBSTITUTIONS: count ref -> hyp", substituted),
        ("DELETIONS: count ref", deleted),
        ("INSERTIONS: count hyp", inserted),
    ):
        yield f"\n{title}"
        for count, entry in sorted(((n, entry) for entry, n in table.items()), reverse=True):
            yield f"{count}   {entry}"
    yield "\nPER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"
    wrong = {word: in_ref[word] + in_hyp[word] - 2 * correct[word] for word in in_ref | in_hyp}
    for word in sorted(wrong, key=lambda word: (wrong[word], word), reverse=True):
        yield f"{word}   {correct[word]} {wrong[word]} {in_ref[word]} {in_hyp[word]}"


def count_errors(reference: list[str], hypothesis: list[str]) -> int:
    if not reference:
        return len(hypothesis)
    return kaldialign.edit_distance(reference, hypothesis)["total"]
