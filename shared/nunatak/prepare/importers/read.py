"""A user's corpus as utterances, each with a part and an id of its own."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.detect import read_forms
from nunatak.prepare.importers.splits import assign_parts

logger = logging.getLogger(__name__)

MAX_TEXT_CHARACTERS = 20_000


def read_user_corpus(
    corpus: Path, options: CorpusOptions, normalize: Callable[[str], str]
) -> list[Utterance]:
    """Nothing is left out here: an utterance that cannot be used carries its fault."""
    utterances = _named(read_forms(corpus, options))
    first_places: dict[tuple[str, str], str] = {}

    def fault(utterance: Utterance) -> str:
        key = utterance.part, utterance.id
        if key in first_places:
            return f"the id is also at {first_places[key]}"
        first_places[key] = utterance.source
        if not utterance.command and not os.path.isfile(utterance.audio):
            return f"the audio file is missing, {utterance.audio}"
        if len(utterance.text or "") > MAX_TEXT_CHARACTERS:
            return f"the transcript is over the limit of {MAX_TEXT_CHARACTERS:,} characters"
        return "" if normalize(utterance.text or "") else "the transcript is empty"

    utterances = [u._replace(fault=u.fault or fault(u)) for u in utterances]
    utterances = assign_parts(utterances, corpus, options)
    _warn_of_leaks([utterance for utterance in utterances if not utterance.fault])
    return utterances


def _as_id(name: str) -> str:
    """Files of results part their columns by white space."""
    name = name.encode(errors="replace").decode()  # a file name may be any bytes
    return "_".join(unicodedata.normalize("NFC", name).split())


def _named(utterances: Sequence[Utterance]) -> list[Utterance]:
    """An utterance with no id takes its file's name, with the folders if that is not enough."""
    files = {u.audio for u in utterances if not (u.fault or u.command)}
    stems = Counter(path.stem for path in files)
    root = os.path.commonpath(files) if files else ""

    def recording_name(path: Path) -> str:
        return path.stem if stems[path.stem] == 1 else "-".join(path.relative_to(root).parts)

    named = []
    for u in utterances:
        if not u.fault:
            recording = u.recording or recording_name(u.audio)
            is_segment = bool(u.start) or u.end is not None
            name = u.id or recording + f"-{round(1000 * u.start):08}" * is_segment
            u = u._replace(id=name, recording=_as_id(recording) * is_segment)
        named.append(u._replace(id=_as_id(u.id)))
    return named


def _warn_of_leaks(utterances: Sequence[Utterance]) -> None:
    def sound(utterance: Utterance) -> tuple[object, ...]:
        return utterance.audio, utterance.command, utterance.start, utterance.channel

    trained = {sound(u) for u in utterances if u.part.startswith("train")}
    if leaks := [u for u in utterances if not u.part.startswith("train") and sound(u) in trained]:
        logger.warning(
            "%d utterances of dev or test are also in train, which flatters the scores. The first "
            "is at %s.",
            *(len(leaks), leaks[0].source),
        )
