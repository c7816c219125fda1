"""Scores a file of hypotheses against a file of references, under the text rule."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from nunatak.analysis.transcript_files import read_transcripts
from nunatak.errors import UserError
from nunatak.text.asr_rules import is_unspaced
from nunatak.text.scoring import Metric, Scored, align, scoring_units

logger = logging.getLogger(__name__)

# Aligning two texts takes memory for the product of their lengths, so those have a limit.
MAX_UNITS = 20_000
_IDS_SHOWN = 10


class System(NamedTuple):
    """One system's score on every reference."""

    scored: list[Scored]
    missing: list[str]  # These references have no hypothesis, and count as not recognised.
    extra: list[str]  # These hypotheses have no reference, and are not scored.


class References:
    """The references of one file. Without a `metric`, their script chooses it."""

    def __init__(self, path: Path, normalize: Callable[[str], str], metric: Metric | None) -> None:
        self._path, self._normalize = path, normalize
        texts = read_transcripts(path, "ref")
        self.metric: Metric = metric or ("cer" if is_unspaced("".join(texts.values())) else "wer")
        self._units = self._as_units(texts, path)
        if not any(self._units.values()):
            raise UserError(
                f"{path} holds no words. Write an id, a space and its text on each line."
            )

    def _as_units(self, texts: Mapping[str, str], path: Path) -> dict[str, list[str]]:
        units = {n: scoring_units(self._normalize(text), self.metric) for n, text in texts.items()}
        for name in (name for name in units if len(units[name]) > MAX_UNITS):
            raise UserError(
                f"{path}: {name} is over the limit of {MAX_UNITS:,} words or characters for one "
                "utterance. Score it in parts."
            )
        return units

    def score(self, path: Path) -> System:
        found = self._with_own_ids(self._as_units(read_transcripts(path, "hyp"), path))
        missing = [name for name in self._units if name not in found]
        extra = [name for name in found if name not in self._units]
        if len(missing) == len(self._units):
            raise UserError(
                f"{path} has none of the ids of {self._path}: it begins with {extra[0]!r}, and "
                f"that with {missing[0]!r}. Give files of the same utterances, each with its id."
            )
        if missing:
            logger.warning(
                f"{path} lacks {len(missing)} of the {len(self._units)} ids, whose words count as "
                f"deleted: {_some(missing)}"
            )
        if extra:
            logger.warning(
                f"{self._path} lacks {len(extra)} ids of {path}, which are not scored: "
                f"{_some(extra)}"
            )
        scored = [align(name, words, found.get(name, [])) for name, words in self._units.items()]
        return System(scored=scored, missing=missing, extra=extra)

    def _with_own_ids(self, found: dict[str, list[str]]) -> dict[str, list[str]]:
        """If no id matches, a path stands for its file's name, where that tells the files apart."""
        own, theirs = ({_stem(name): name for name in names} for names in (self._units, found))
        is_clear = len(own) == len(self._units) and len(theirs) == len(found)
        if found.keys() & self._units.keys() or not is_clear:
            return found
        return {own.get(stem, name): found[name] for stem, name in theirs.items()}


def _stem(name: str) -> str:
    return "_".join(re.sub(r"^.*[/\\]|\.[A-Za-z]\w{1,3}$", "", name).split())


def _some(names: Collection[str]) -> str:
    more = " ... --format jsonl lists them all." if len(names) > _IDS_SHOWN else ""
    return " ".join(list(names)[:_IDS_SHOWN]) + more
