"""Checks a recipe's utterances in stage 1, and writes lhotse manifests."""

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
from nunatak.data.corpus import MODEL_LABELLED, DataModule, StatedLength, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import FOREIGN_DATA_FIX, Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, file_state
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.logs import progress_bar
from nunatak.prepare.exclusions import exclude
from nunatak.prepare.faults import (
    NO_TRANSCRIPT,
    Fault,
    check_faults,
    faults_file,
    read_faults,
    write_faults,
)
from nunatak.prepare.migrations import stamped_fields
from nunatak.prepare.piped_audio import run_commands
from nunatak.prepare.records import all_channels, audio_path, recording_record, write_manifest
from nunatak.prepare.split_history import SplitHistory
from nunatak.prepare.splits import draw_parts
from nunatak.text.sample import Transcripts

logger = logging.getLogger(__name__)

READER_VERSION = 2  # Raise this if audio is read in a new way. Stamps of format 1 lack it.
END_TOLERANCE = 0.1  # Seconds by which a rounded end time may exceed the recording.


@dataclass(frozen=True)
class StageOneOptions:
    """Checking a corpus and computing its features."""

    max_bad_share: float = option(
        0.02, "Largest fraction of a training part to drop as unusable.", at_least=0, at_most=1
    )
    num_jobs: int = option(1, "Processes for stage 1.", at_least=1)


def prepare_manifests(
    module: DataModule,
    corpus_dir: Path,
    parts: Sequence[str],
    out_dir: Path,
    options: StageOneOptions,
    excluded: Path | None = None,
) -> None:
    """Write `CORPUS_recordings_PART` and `CORPUS_supervisions_PART`, unless they are current.

    `excluded` lists the ids of training utterances to leave out.
    """
    if not (corpus_dir.is_dir() or (module.is_users_own and corpus_dir.exists())):
        raise UserError(
            f"{corpus_dir}: there is no such folder. Give the corpus with --corpus-dir, or run "
            "stage 0 to download it."
        )
    recordings = Manifests(out_dir, module.corpus, "recordings")
    supervisions = Manifests(out_dir, module.corpus, "supervisions")
    scanned = [
        _normalized(u, module)
        for u in module.scan(corpus_dir, parts)
        if not parts or u.part in parts or u.split
    ]
    if any(utterance.command for utterance in scanned):
        scanned = run_commands(scanned, out_dir / "audio", options.num_jobs)
    history = None
    if split := next((u.split for u in scanned if u.split), None):
        history = SplitHistory(recordings, corpus_dir, split)
        scanned = draw_parts(scanned, split, history, corpus_dir)
    by_part: dict[str, list[Utterance]] = defaultdict(list)
    for utterance in scanned:
        if not parts or utterance.part in parts:
            by_part[utterance.part].append(utterance)
    missing = [part for part in parts if part not in by_part]
    if missing or not by_part:
        what = f"part {missing[0]}" if missing else "utterances"
        raise UserError(f"{corpus_dir} holds no {what}. Check --corpus-dir, or unpack it again.")

    if excluded:
        exclude(by_part, excluded)

    paths = (kind.path(part) for part in by_part for kind in (recordings, supervisions))
    refuse_foreign(paths, FOREIGN_DATA_FIX)
    faults: list[Fault] = []
    good: dict[str, int] = {}
    pending = []
    for part, utterances in sorted(by_part.items()):
        utterances.sort(key=lambda utterance: utterance.id)
        states = [(stamped_fields(u), file_state(u.audio)) for u in utterances]
        lengths = [[u.stated for u in utterances]] if any(u.stated for u in utterances) else []
        written = [[u.written for u in utterances]] if any(u.written for u in utterances) else []
        stamp_path = out_dir / f".{module.corpus}_{part}.done"
        stamp = Stamp(stamp_path, states, module.language, READER_VERSION, *lengths, *written)
        faults_path = faults_file(out_dir, module.corpus, part)
        outputs = [recordings.path(part), supervisions.path(part), faults_path]
        if stamp.is_current():
            part_faults = read_faults(faults_path)
        else:
            usable, part_faults = _inspect(part, utterances, module.max_seconds, options)
            if stamp_path.exists():
                cause = _first_difference(usable, recordings.path(part), supervisions.path(part))
                released = [(states, module.language), (states, module.language, READER_VERSION)]
                if any(Stamp(stamp_path, *inputs).is_current() for inputs in released):
                    # An earlier release prepared these very files, so any difference is its fault.
                    cause = cause and f"it was misread: {cause}"
                else:
                    cause = cause or "its files or their dates have changed"
                if cause:
                    logger.warning("%s is prepared again, since %s.", part, cause)
                else:
                    stamp.write(outputs)
            if not stamp.is_current():
                pending.append((part, usable, part_faults, stamp, outputs))
        faults += part_faults
        good[part] = len(utterances) - len(part_faults)
    # Nothing is replaced until the whole corpus has passed.
    check_faults(
        faults, good, module, options.max_bad_share, out_dir / f"{module.corpus}_left_out.tsv"
    )

    if history:
        history.save()
    if pending:
        with replacing(out_dir, fix=FOREIGN_DATA_FIX) as draft:
            for part, usable, part_faults, stamp, _ in pending:
                audio = {u.recording or u.id: (u, info) for u, info in usable}
                write_manifest(
                    draft / recordings.path(part).name,
                    (_recording(name, u, info) for name, (u, info) in audio.items()),
                )
                write_manifest(
                    draft / supervisions.path(part).name,
                    (_supervision(u, info, module) for u, info in usable),
                )
                write_faults(faults_file(draft, module.corpus, part), part_faults)
                stamp.clear()
            recordings.set_parts(None)
    for *_, stamp, outputs in pending:
        stamp.write(outputs)
    recordings.set_parts(sorted(by_part))
    if not pending:
        logger.info("The manifests in %s are up to date.", out_dir)


def _normalized(utterance: Utterance, module: DataModule) -> Utterance:
    if not utterance.text:
        return utterance
    text, written = module.normalize(utterance.text), module.written(utterance.text)
    return utterance._replace(text=text, written=None if written == text else written)


def training_texts(module: DataModule, work: WorkDir) -> Transcripts:
    """Return the transcripts of the training parts, and none of dev or test."""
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


def _first_difference(
    usable: Sequence[tuple[Utterance, AudioInfo]], recordings: Path, supervisions: Path
) -> str | None:
    """The first difference between a part's scan and its stored manifests, if any."""
    try:
        lengths = {audio_path(r): r["duration"] for r in read_manifest(recordings) if r["sources"]}
        segments = {record["id"]: record for record in read_manifest(supervisions)}
    except UserError:
        return "its manifests are missing or damaged"
    for utterance, info in usable:
        if utterance.id not in segments:
            return f"{utterance.id} was not in it"
        segment = segments.pop(utterance.id)
        if (text := segment["text"]) != utterance.text:
            return f"the transcript of {utterance.id} reads {utterance.text!r}, not {text!r}"
        if segment.get("custom", {}).get("written", utterance.written) != utterance.written:
            return f"the case or punctuation of {utterance.id} has changed"
        now = info.samples / info.sample_rate
        before = lengths.get(utterance.audio, now)
        if abs(now - before) > length_tolerance(info.sample_rate):
            return f"{utterance.audio} lasts {now:.1f} s from the file's start, not {before:.1f} s"
        now, before = _span(utterance, info)[1], segment["duration"]
        if abs(now - before) > length_tolerance(info.sample_rate):
            return f"{utterance.id} lasts {now:.1f} s, not {before:.1f} s"
    return f"{next(iter(segments))} is no longer in it" if segments else None


def _measure(path: Path) -> AudioInfo | str:
    """Return the size of a recording, or why it cannot be read."""
    try:
        return audio_info(path)
    except AudioError as error:
        return error.cause


def _inspect(
    part: str, utterances: Sequence[Utterance], max_seconds: float, options: StageOneOptions
) -> tuple[list[tuple[Utterance, AudioInfo]], list[Fault]]:
    """Return the usable utterances, each with its recording's size, and the faults of the rest."""
    for first, second in pairwise(u for u in utterances if not u.fault):
        if first.id == second.id:
            raise UserError(
                f"{second.source or second.audio}: the id {second.id} is also at "
                f"{first.source or first.audio}. Remove one of the two."
            )
    in_files = (u for u in utterances if not (u.fault or u.in_shar) and u.text is not None)
    paths = list({utterance.audio: None for utterance in in_files})
    sizes = {}
    with (
        ThreadPoolExecutor(options.num_jobs) as pool,
        progress_bar(f"checking {part}", len(paths), " files") as bar,
    ):
        for path, size in zip(paths, pool.map(_measure, paths), strict=True):
            sizes[path] = size
            bar.update()
    usable, faults, too_long = [], [], []
    for utterance in utterances:
        place, size = utterance.source or str(utterance.audio), sizes.get(utterance.audio, "")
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
            usable.append((utterance, size))
            continue
        elif (seconds := _span(utterance, size)[1]) > max_seconds:
            too_long.append((seconds, f"{place}: {cause}"))
        faults.append(Fault(part=part, id=utterance.id, place=place, cause=cause))
    # One such utterance can hold more audio than all the others, so they are counted by length.
    if too_long and len(faults) <= options.max_bad_share * len(utterances):
        lost = sum(seconds for seconds, _ in too_long)
        share = lost / (lost + sum(_span(u, info)[1] for u, info in usable))
        if share > options.max_bad_share and part.startswith("train"):
            raise UserError(
                f"{max(too_long)[1]}. Such utterances hold {share:.1%} of the audio of {part}. To "
                f"train without them, raise --max-bad-share from {options.max_bad_share:g}."
            )
    return usable, faults


def _is_longer_than_stated(stated: StatedLength, info: AudioInfo) -> bool:
    return info.samples / info.sample_rate > stated.seconds + stated.tolerance


def _span(utterance: Utterance, info: AudioInfo) -> tuple[float, float]:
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
    duration = _span(utterance, info)[1]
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


def _recording(name: str, utterance: Utterance, info: AudioInfo) -> dict[str, Any]:
    if utterance.in_shar:
        return {"id": name, **utterance.in_shar["recording"]}
    return recording_record(name, utterance.audio, info)


def _supervision(utterance: Utterance, info: AudioInfo, module: DataModule) -> dict[str, Any]:
    start, duration = _span(utterance, info)
    record: dict[str, Any] = {
        "id": utterance.id,
        "recording_id": utterance.recording or utterance.id,
        "start": start,
        "duration": duration,
        "channel": all_channels(info.channels) if utterance.channel is None else utterance.channel,
        "text": utterance.text,
    }
    if module.language:
        record["language"] = module.language
    if utterance.speaker:
        record["speaker"] = utterance.speaker
    if utterance.part == MODEL_LABELLED:
        record["custom"] = {"model_labelled": True}
    if utterance.written:
        record.setdefault("custom", {})["written"] = utterance.written
    if utterance.in_shar and "features" in utterance.in_shar:
        record.setdefault("custom", {})["features"] = utterance.in_shar["features"]
    return record
