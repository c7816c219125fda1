"""Stage 1, first half: from a recipe's utterances to checked lhotse manifests."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from nunatak.audio.io import AudioError, AudioInfo, audio_info, length_tolerance
from nunatak.config import option
from nunatak.data.corpus import DataModule, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, file_state
from nunatak.logs import progress_bar
from nunatak.prepare.faults import (
    NO_TRANSCRIPT,
    Fault,
    check_faults,
    faults_file,
    read_faults,
    write_faults,
)
from nunatak.prepare.piped_audio import run_commands
from nunatak.prepare.records import all_channels, audio_path, recording_record, write_manifest
from nunatak.text.sample import Transcripts

logger = logging.getLogger(__name__)

READER_VERSION = 2  # of the way audio is read; the stamps of the first release have none
END_TOLERANCE = 0.1  # seconds by which a rounded time may pass the audio's end


@dataclass(frozen=True)
class StageOneOptions:
    """Checking a corpus and computing its features."""

    max_bad_share: float = option(
        0.02, "Largest share of a training part to leave out as unreadable", at_least=0, at_most=1
    )
    num_jobs: int = option(1, "How many processes work in parallel", at_least=1)


def prepare_manifests(
    module: DataModule,
    corpus_dir: Path,
    parts: Sequence[str],
    out_dir: Path,
    options: StageOneOptions,
) -> None:
    """Write `CORPUS_recordings_PART` and `CORPUS_supervisions_PART`, unless they are current."""
    if not (corpus_dir.is_dir() or (module.is_users_own and corpus_dir.exists())):
        raise UserError(
            f"{corpus_dir}: there is no such folder. Give the corpus with --corpus-dir, or run "
            "stage 0 to download it."
        )
    by_part: dict[str, list[Utterance]] = defaultdict(list)
    for utterance in module.scan(corpus_dir, parts):
        if not parts or utterance.part in parts:
            text = utterance.text and module.normalize(utterance.text)
            by_part[utterance.part].append(utterance._replace(text=text))
    missing = [part for part in parts if part not in by_part]
    if missing or not by_part:
        what = f"part {missing[0]}" if missing else "utterances"
        raise UserError(f"{corpus_dir} holds no {what}. Check --corpus-dir, or unpack it again.")

    recordings = Manifests(out_dir, module.corpus, "recordings")
    supervisions = Manifests(out_dir, module.corpus, "supervisions")
    faults: list[Fault] = []
    good: dict[str, int] = {}
    pending = []
    for part, utterances in sorted(by_part.items()):
        utterances.sort(key=lambda utterance: utterance.id)
        if any(utterance.command for utterance in utterances):
            utterances = run_commands(utterances, out_dir / "audio", options.num_jobs)
        states = [(u, file_state(u.audio)) for u in utterances]
        stamp_path = out_dir / f".{module.corpus}_{part}.done"
        stamp = Stamp(stamp_path, states, module.language, READER_VERSION)
        faults_path = faults_file(out_dir, module.corpus, part)
        outputs = [recordings.path(part), supervisions.path(part), faults_path]
        if stamp.is_current():
            part_faults = read_faults(faults_path)
        else:
            usable, part_faults = _inspect(part, utterances, module.max_seconds, options.num_jobs)
            if not Stamp(stamp_path, states, module.language).is_current():
                pending.append((part, usable, part_faults, stamp, outputs))
            elif cause := _misreading(usable, part_faults, recordings.path(part), faults_path):
                logger.warning("%s is prepared again, since it was misread: %s.", part, cause)
                pending.append((part, usable, part_faults, stamp, outputs))
            else:
                stamp.write(outputs)
        faults += part_faults
        good[part] = len(utterances) - len(part_faults)
    # Nothing is replaced until the whole corpus has passed.
    check_faults(
        faults, good, module, options.max_bad_share, out_dir / f"{module.corpus}_left_out.tsv"
    )

    for part, usable, part_faults, stamp, outputs in pending:
        recordings.set_parts(None)
        stamp.clear()
        audio = {u.recording or u.id: (u.audio, info) for u, info in usable}
        write_manifest(recordings.path(part), (recording_record(k, *v) for k, v in audio.items()))
        write_manifest(supervisions.path(part), (_supervision(*pair, module) for pair in usable))
        write_faults(faults_file(out_dir, module.corpus, part), part_faults)
        stamp.write(outputs)
    recordings.set_parts(sorted(by_part))
    if not pending:
        logger.info("The manifests in %s are up to date.", out_dir)


def training_texts(module: DataModule, work: WorkDir) -> Transcripts:
    """The transcripts of the training parts, and none of dev or test."""
    cuts = Manifests(work.fbank, module.corpus)
    parts = module.train_parts(cuts.parts())
    if not parts:
        raise UserError(
            f"{work.fbank} has no training part to learn from, only {', '.join(cuts.parts())}. "
            "Add one to the corpus; to decode with a model that you have, use --stop-stage 1."
        )
    return Transcripts(
        lambda: (cut_text(cut) for part in parts for cut in read_manifest(cuts.path(part)))
    )


def _misreading(
    usable: Sequence[tuple[Utterance, AudioInfo]],
    faults: Sequence[Fault],
    old_recordings: Path,
    old_faults: Path,
) -> str | None:
    """What the first release got wrong in a part's manifests, if anything."""
    lengths = {audio_path(record): record["duration"] for record in read_manifest(old_recordings)}
    left_out = {fault.id for fault in read_faults(old_faults)}
    for utterance, info in usable:
        if utterance.id in left_out:
            return f"{utterance.audio} was left out, but can be used"
        before, now = lengths[utterance.audio], info.samples / info.sample_rate
        if abs(now - before) > length_tolerance(info.sample_rate):
            return f"{utterance.audio} lasts {now:.1f} s from the file's start, not {before:.1f} s"
    new_faults = (f"{fault.place}: {fault.cause}" for fault in faults if fault.id not in left_out)
    return next(new_faults, None)


def _measure(path: Path) -> AudioInfo | str:
    """The size of a recording, or why it cannot be read."""
    try:
        return audio_info(path)
    except AudioError as error:
        return error.cause


def _inspect(
    part: str, utterances: Sequence[Utterance], max_seconds: float, num_jobs: int
) -> tuple[list[tuple[Utterance, AudioInfo]], list[Fault]]:
    """The utterances that can be used, each with the size of its recording, and the others."""
    for first, second in pairwise(u for u in utterances if not u.fault):
        if first.id == second.id:
            raise UserError(
                f"{second.source or second.audio}: the id {second.id} is also at "
                f"{first.source or first.audio}. Remove one of the two."
            )
    paths = list({u.audio: None for u in utterances if not u.fault and u.text is not None})
    sizes = {}
    with (
        ThreadPoolExecutor(num_jobs) as pool,
        progress_bar(f"checking {part}", len(paths), " files") as bar,
    ):
        for path, size in zip(paths, pool.map(_measure, paths), strict=True):
            sizes[path] = size
            bar.update()
    usable, faults = [], []
    for utterance in utterances:
        place, size = utterance.source or str(utterance.audio), sizes.get(utterance.audio, "")
        if utterance.fault:
            cause = utterance.fault
        elif utterance.text is None:
            place, cause = str(utterance.audio), NO_TRANSCRIPT
        elif isinstance(size, str) and not utterance.audio.exists():
            cause = f"the transcript has no audio, {utterance.audio}"
        elif not utterance.text and part.startswith("train"):  # in a score it counts insertions
            cause = "the transcript is empty"
        elif isinstance(size, str):
            place, cause = str(utterance.audio), size
        elif not (cause := _span_fault(utterance, size, max_seconds)):
            usable.append((utterance, size))
            continue
        faults.append(Fault(part=part, id=utterance.id, place=place, cause=cause))
    return usable, faults


def _span(utterance: Utterance, info: AudioInfo) -> tuple[float, float]:
    """Start and duration in seconds, on whole samples and within the audio."""
    first, last = round(utterance.start * info.sample_rate), info.samples
    if utterance.end is not None:
        last = min(last, round(utterance.end * info.sample_rate))
    return first / info.sample_rate, (last - first) / info.sample_rate


def _span_fault(utterance: Utterance, info: AudioInfo, max_seconds: float) -> str:
    """Why the segment does not fit its recording, or an empty string if it does."""
    start, end, length = utterance.start, utterance.end, info.samples / info.sample_rate
    duration = _span(utterance, info)[1]
    if start >= length or (end or 0) > length + END_TOLERANCE:
        return f"the segment reaches {end or start:g} s, past the audio's end at {length:g} s"
    if duration <= 0:
        return f"the segment from {start:g} s to {end:g} s is empty"
    if duration > max_seconds:
        return f"it lasts {duration:.0f} s, over the limit of {max_seconds:g} s; cut it up"
    if (utterance.channel or 0) >= info.channels:
        return f"the audio has no channel {utterance.channel}"
    return ""


def _supervision(utterance: Utterance, info: AudioInfo, module: DataModule) -> dict[str, Any]:
    start, duration = _span(utterance, info)
    return {
        "id": utterance.id,
        "recording_id": utterance.recording or utterance.id,
        "start": start,
        "duration": duration,
        "channel": all_channels(info.channels) if utterance.channel is None else utterance.channel,
        "text": utterance.text,
        **({"language": module.language} if module.language else {}),
        **({"speaker": utterance.speaker} if utterance.speaker else {}),
    }
