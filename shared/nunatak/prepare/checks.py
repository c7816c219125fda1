"""Stage 1's check of each utterance against its audio."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from nunatak.audio.io import AudioError, AudioInfo, audio_info
from nunatak.data.corpus import StatedLength, Utterance
from nunatak.errors import UserError
from nunatak.logs import progress_bar
from nunatak.prepare.faults import NO_TRANSCRIPT, Fault
from nunatak.prepare.parts import Part

END_TOLERANCE = 0.1  # Seconds by which a rounded end time may exceed the recording.
_BLOCK = 2000  # utterances whose files are opened in parallel
_REMEMBERED_FILES = 20_000  # Many segments may share one recording.


def _measure(path: Path) -> AudioInfo | str:
    """Return the size of a recording, or why it cannot be read."""
    try:
        return audio_info(path)
    except AudioError as error:
        return error.cause


def _with_sizes(
    utterances: Iterable[Utterance], num_jobs: int
) -> Iterator[tuple[Utterance, AudioInfo | str]]:
    """Each utterance with what `_measure` gives, or "" if its file need not be opened."""
    rest, measure = iter(utterances), functools.lru_cache(_REMEMBERED_FILES)(_measure)
    with ThreadPoolExecutor(num_jobs) as pool:
        while block := list(islice(rest, _BLOCK)):
            in_files = (u for u in block if not (u.fault or u.in_shar) and u.text is not None)
            paths = list({utterance.audio: None for utterance in in_files})
            sizes = dict(zip(paths, pool.map(measure, paths), strict=True))
            yield from ((utterance, sizes.get(utterance.audio, "")) for utterance in block)


def _distinct(part: str, utterances: Part) -> Iterator[Utterance]:
    """Refuse an id that is repeated, and show the progress."""
    last = None
    with progress_bar(f"checking {part}", utterances.size, " utterances") as bar:
        for each in utterances:
            if last and last.id == each.id and not each.fault:
                raise UserError(
                    f"{each.source or each.audio}: the id {each.id} is also at "
                    f"{last.source or last.audio}. Remove one of the two."
                )
            last = last if each.fault else each
            bar.update()
            yield each


def usable_utterances(
    part: str,
    utterances: Part,
    faults: list[Fault],
    *,
    max_seconds: float,
    max_bad_share: float,
    num_jobs: int,
) -> Iterator[tuple[Utterance, AudioInfo]]:
    """Yield each with its recording's size, and append the faults of the rest to `faults`."""
    too_long, usable_seconds = [], 0.0
    for utterance, size in _with_sizes(_distinct(part, utterances), num_jobs):
        place = utterance.source or str(utterance.audio)
        if utterance.in_shar:
            stored = utterance.in_shar["recording"]
            size = AudioInfo(
                stored["sampling_rate"], stored["num_samples"], len(stored["channel_ids"])
            )
        if utterance.fault:
            cause = utterance.fault
        elif utterance.text is None:
            place, cause = str(utterance.audio), NO_TRANSCRIPT
        elif isinstance(size, str) and not utterance.audio.exists():
            cause = f"the transcript has no audio, {utterance.audio}"
        elif not utterance.text and part.startswith("train"):  # A score can use it.
            cause = "the transcript is empty"
        elif isinstance(size, str):
            place, cause = str(utterance.audio), size
        elif not (cause := _span_fault(utterance, size, max_seconds)):
            usable_seconds += span_of(utterance, size)[1]
            yield utterance, size
            continue
        elif (seconds := span_of(utterance, size)[1]) > max_seconds:
            too_long.append((seconds, f"{place}: {cause}"))
        faults.append(Fault(part=part, id=utterance.id, place=place, cause=cause))
    # One such utterance can hold more audio than all the others, so they are counted by length.
    if too_long and len(faults) <= max_bad_share * utterances.size:
        lost = sum(seconds for seconds, _ in too_long)
        share = lost / (lost + usable_seconds)
        if share > max_bad_share and part.startswith("train"):
            raise UserError(
                f"{max(too_long)[1]}. Such utterances hold {share:.1%} of the audio of {part}. To "
                f"train without them, raise --max-bad-share from {max_bad_share:g}."
            )


def _is_longer_than_stated(stated: StatedLength, info: AudioInfo) -> bool:
    return info.samples / info.sample_rate > stated.seconds + stated.tolerance


def span_of(utterance: Utterance, info: AudioInfo) -> tuple[float, float]:
    """Return the start and the duration in seconds, on whole samples and within the audio."""
    first, last = round(utterance.start * info.sample_rate), info.samples
    if utterance.end is not None:
        last = min(last, round(utterance.end * info.sample_rate))
    elif utterance.stated and _is_longer_than_stated(utterance.stated, info):
        last = round(utterance.stated.seconds * info.sample_rate)
    return first / info.sample_rate, (last - first) / info.sample_rate


def _span_fault(utterance: Utterance, info: AudioInfo, max_seconds: float) -> str:
    """Say why the segment does not fit its recording, or return "" if it does."""
    start, end, length = utterance.start, utterance.end, info.samples / info.sample_rate
    duration = span_of(utterance, info)[1]
    if start >= length or (end or 0) > length + END_TOLERANCE:
        return f"the segment reaches {end or start:g} s, past the audio's end at {length:g} s"
    if (
        (stated := utterance.stated)
        and not stated.is_limit
        and _is_longer_than_stated(stated, info)
    ):
        cause = f"the segment has no start, and lasts {stated.seconds:g} s of {length:.1f} s"
        return f"{cause}; give a start of 0, or correct the duration"
    if duration <= 0:
        return f"the segment from {start:g} s to {end:g} s is empty"
    if duration > max_seconds:
        limit = f"over the limit of {max_seconds:g} s"
        return f"it lasts {duration:.0f} s, {limit}; cut it up with nunatak align"
    if (utterance.channel or 0) >= info.channels:
        return f"the audio has no channel {utterance.channel}"
    return ""
