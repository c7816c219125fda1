"""Scores hypothesis files against a reference file, after text normalisation."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from nunatak.errors import UserError
from nunatak.evaluation.results import speakers_of
from nunatak.evaluation.transcripts.entry import Entry, Transcripts
from nunatak.evaluation.transcripts.pairing import Pairing, pair
from nunatak.evaluation.transcripts.read import Reader, UnknownForm
from nunatak.files import read_lines
from nunatak.text.alignment import Alternatives, Costs, Item, OptionalWord, count_readings, word_of
from nunatak.text.asr_rules import is_unspaced
from nunatak.text.scoring import Metric, Scored, align, scoring_units, with_speakers

logger = logging.getLogger(__name__)

# Words or characters per utterance. Alignment is quadratic in the length.
MAX_UNITS = 100_000
MAX_READINGS = 4096  # A hypothesis is aligned once per expansion of its alternatives.
_IDS_SHOWN = 10


class System(NamedTuple):
    """One system's score on every reference."""

    scored: list[Scored]
    missing: list[str]  # ids of references without a hypothesis, scored as deletions
    extra: list[str]  # ids of hypotheses without a reference, not scored


def read_sides(
    paths: Sequence[Path], ref: Reader, hyp: Reader
) -> tuple[Transcripts, list[Transcripts]]:
    """Read the references, which come first, and each system's hypotheses."""
    try:
        references = ref.read(paths[0])
    except UnknownForm as unknown:  # The hypotheses may show that its first words are ids.
        try:
            known_ids = {entry.id for entry in hyp.read(paths[1]).entries}
        except UserError:
            raise unknown from None
        references = ref._replace(known_ids=known_ids).read(paths[0])
    hyp = hyp._replace(known_ids={entry.id for entry in references.entries})
    systems = [hyp.read(path) for path in paths[1:]]
    for system in systems:
        if system.column and system.column == references.column and system.path.samefile(paths[0]):
            raise UserError(
                f"{system.path}: {system.column} would be both the references and the hypotheses. "
                "Give a file of hypotheses, or name their column with --hyp-column."
            )
    return references, systems


def read_speakers(paths: Sequence[Path], utt2spk: Path | None) -> dict[str, str]:
    """The speakers in `utt2spk`, or else those of the files' Kaldi folder or run."""
    if utt2spk is None:
        utt2spk = paths[0].parent / "utt2spk"
        if not utt2spk.is_file():
            return next(filter(None, map(speakers_of, paths)), {})
    speakers = {}
    for number, line in read_lines(utt2spk):
        if len(cells := line.split("\t" if "\t" in line else None)) != 2:
            raise UserError(f"{utt2spk}:{number}: write an id and its speaker on each line.")
        speakers[cells[0].strip()] = cells[1].strip()
    return speakers


def metric_by_script(references: Transcripts) -> Metric:
    texts = (text for entry in references.entries for text in _texts(entry.items))
    return "cer" if is_unspaced(" ".join(texts)) else "wer"


def _texts(items: Sequence[Item]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Alternatives):
            yield from (text for branch in item.branches for text in _texts(branch))
        else:
            yield word_of(item)


class Scorer(NamedTuple):
    normalize: Callable[[str], str]
    metric: Metric
    costs: Costs
    speakers: Mapping[str, str]  # by id; these win over any that the transcripts name

    def score(self, references: Transcripts, systems: Sequence[Transcripts]) -> list[System]:
        pairings = [pair(references, system) for system in systems]
        if len({frozenset(ref.id for ref, _ in pairing.pairs) for pairing in pairings}) > 1:
            # One system has times and one has not, and a paired test needs the same utterances.
            pairings = [pair(references, system, whole=True) for system in systems]
        return [
            self._score(references.path, system.path, pairing)
            for system, pairing in zip(systems, pairings, strict=True)
        ]

    def _score(self, references: Path, hypotheses: Path, pairing: Pairing) -> System:
        scored, speakers = [], {}
        for ref, hyp in pairing.pairs:
            scored.append(align(ref.id, self._units(ref), self._hypothesis_units(hyp), self.costs))
            named = ref.speaker or (hyp.speaker if hyp and hyp.id == ref.id else None)
            speakers[ref.id] = self.speakers.get(ref.id) or named or ""
        if not any(utterance.reference for utterance in scored):
            raise UserError(
                f"{references} holds no words. Write an id, a space and its text on each line."
            )
        missing = [ref.id for ref, hyp in pairing.pairs if hyp is None]
        if missing:
            logger.warning(
                f"{hypotheses} lacks {len(missing)} of the {len(scored)} ids, whose words count as "
                f"deleted: {_some(missing)}"
            )
        if pairing.extra:
            logger.warning(
                f"{references} lacks {len(pairing.extra)} ids of {hypotheses}, which are not "
                f"scored: {_some(pairing.extra)}"
            )
        return System(with_speakers(scored, speakers), missing, pairing.extra)

    def _hypothesis_units(self, entry: Entry | None) -> list[Item]:
        units = self._units(entry) if entry else []
        if entry and count_readings(units) > MAX_READINGS:
            raise UserError(
                f"{entry.place}: the alternatives of this hypothesis have over {MAX_READINGS:,} "
                "readings. Choose among them, or score shorter segments."
            )
        return units

    def _units(self, entry: Entry) -> list[Item]:
        units = list(self._split(entry.items))
        if sum(1 for _ in _texts(units)) > MAX_UNITS:
            raise UserError(
                f"{entry.place}: {entry.id} is over the limit of {MAX_UNITS:,} words or characters "
                "for one utterance. Score it in parts."
            )
        return units

    def _split(self, items: Sequence[Item]) -> Iterator[Item]:
        """Normalise each text, and split it into words or characters."""
        for is_text, run in groupby(items, lambda item: isinstance(item, str)):
            for item in [" ".join(_texts(list(run)))] if is_text else run:
                if isinstance(item, Alternatives):
                    yield Alternatives([list(self._split(branch)) for branch in item.branches])
                else:
                    units = scoring_units(self.normalize(word_of(item)), self.metric)
                    yield from units if is_text else map(OptionalWord, units)


def _some(names: Collection[str]) -> str:
    more = " ... --format jsonl lists them all." if len(names) > _IDS_SHOWN else ""
    return " ".join(list(names)[:_IDS_SHOWN]) + more
