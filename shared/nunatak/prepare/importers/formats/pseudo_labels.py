"""Pseudo-labels from `nunatak transcribe`: segmented at pauses, and filtered by confidence."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nunatak.audio.pauses import MARGIN, cut_at_pauses
from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.errors import UserError
from nunatak.prepare.importers.audio_paths import AudioFinder
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.formats import faulty
from nunatak.prepare.importers.formats.csv_table import HEADER_LINES
from nunatak.prepare.importers.formats.jsonl import (
    MAX_TRANSCRIPT_CHARACTERS,
    NOT_JSON,
    is_transcript,
    json_objects,
)
from nunatak.text.asr_rules import normalize_text
from nunatak.text.words import close_up

logger = logging.getLogger(__name__)

MAX_SECONDS = 15.0


def holds_transcripts(path: Path) -> bool:
    """Whether `nunatak transcribe --format jsonl` wrote this file."""
    with suppress(UserError):  # The error is raised again if the file is read as a table.
        first = islice(json_objects(path, MAX_TRANSCRIPT_CHARACTERS), HEADER_LINES)
        return any(record and is_transcript(record) for _, record in first)
    return False


def read_pseudo_labels(paths: Sequence[Path], options: CorpusOptions) -> list[Utterance]:
    """A transcript whose text differs from its words was corrected, and is an ordinary row."""
    found, seconds = [], 0.0
    for path in paths:
        objects = list(json_objects(path, MAX_TRANSCRIPT_CHARACTERS))
        find = AudioFinder(path, [str(record.get("path")) for _, record in objects if record])
        for line, record in objects:
            source = f"{path}:{line}"
            try:
                if record is None:
                    raise ValueError(NOT_JSON)
                whole = Utterance("", "", find(record["path"]), record["text"], "", source)
                if record.get("channel") is not None:
                    whole = whole._replace(channel=int(record["channel"]))
                hypothesis = " ".join(word["text"] for word in record["words"])
                if _letters(record["text"]) == _letters(hypothesis):
                    found += list(_segments(whole, record, options.min_confidence))
                    seconds += float(record["duration"])
                else:
                    found.append(whole)
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                cause = f"not a whole transcript ({error}); transcribe its recording again"
                found.append(faulty(source, cause)._replace(part=MODEL_LABELLED))
    kept = [(u.end or 0) - u.start for u in found if u.part == MODEL_LABELLED and not u.fault]
    if not found:
        raise UserError(
            f"{paths[0]}: no segment has a confidence of {options.min_confidence:g}. "
            "Lower --min-confidence, or transcribe with a better model."
        )
    logger.info(
        f"{len(kept)} pseudo-labelled utterances go to training only: {sum(kept) / 60:.1f} of the "
        f"{seconds / 60:.1f} minutes that were transcribed, at --min-confidence "
        f"{options.min_confidence:g}."
    )
    return found


def _letters(text: str) -> str:
    """A change of letter case, spaces or punctuation corrects nothing."""
    return "".join(normalize_text(text, "upper", "remove").split())


def _segments(
    whole: Utterance, record: dict[str, Any], min_confidence: float
) -> Iterator[Utterance]:
    words = record["words"]
    starts, ends, confidences = (
        np.array([float(word[key]) for word in words]) for key in ("start", "end", "confidence")
    )
    # Two neighbours share the pause between them.
    limits = [0.0, *((ends[:-1] + starts[1:]) / 2).tolist(), float(record["duration"])]
    for piece in cut_at_pauses(starts, ends, MAX_SECONDS):
        text = close_up(" ".join(words[number]["text"] for number in piece))
        if confidences[piece].mean() >= min_confidence and "⁇" not in text:
            yield whole._replace(
                part=MODEL_LABELLED,
                text=text,
                start=round(max(float(starts[piece[0]]) - MARGIN, limits[piece.start]), 3),
                end=round(min(float(ends[piece[-1]]) + MARGIN, limits[piece.stop]), 3),
            )
