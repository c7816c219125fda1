"""Writes a recipe's utterances as lhotse manifests, in stage 1."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from nunatak.audio.io import AudioInfo, length_tolerance
from nunatak.config import option
from nunatak.data.corpus import MODEL_LABELLED, DataModule, Utterance
from nunatak.data.cuts import read_manifest
from nunatak.data.index import ManifestIndex
from nunatak.data.workdir import FOREIGN_DATA_FIX, Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, file_state
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.prepare.checks import span_of, usable_utterances
from nunatak.prepare.exclusions import exclude
from nunatak.prepare.faults import (
    Fault,
    check_faults,
    faults_file,
    read_faults,
    write_faults,
)
from nunatak.prepare.migrations import stamped_fields
from nunatak.prepare.parts import Part, into_parts
from nunatak.prepare.piped_audio import run_commands
from nunatak.prepare.records import all_channels, audio_path, recording_record, write_manifest
from nunatak.prepare.split_history import SplitHistory
from nunatak.prepare.splits import draw_parts
from nunatak.text.sample import Transcripts

logger = logging.getLogger(__name__)

READER_VERSION = 2  # Raise this if audio is read in a new way. Stamps of format 1 lack it.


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
    scanned = (
        _normalized(u, module)
        for u in module.scan(corpus_dir, parts)
        if not parts or u.part in parts or u.split
    )
    history = None
    whole: Sequence[Utterance] = DiskList(scanned)
    if any(utterance.command for utterance in whole):
        whole = run_commands(whole, out_dir / "audio", options.num_jobs)
    if split := next((u.split for u in whole if u.split), None):
        history = SplitHistory(recordings, corpus_dir, split)
        whole = draw_parts(whole, split, history, corpus_dir)
    by_part = into_parts(u for u in whole if not parts or u.part in parts)
    del whole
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
    for part, utterances in by_part.items():
        lengths = [(u.stated for u in utterances)] if utterances.has_stated_lengths else []
        written = [(u.written for u in utterances)] if utterances.has_written_text else []
        states = functools.partial(_states, utterances)
        stamp_path = out_dir / f".{module.corpus}_{part}.done"
        stamp = Stamp(stamp_path, states(), module.language, READER_VERSION, *lengths, *written)
        faults_path = faults_file(out_dir, module.corpus, part)
        outputs = [recordings.path(part), supervisions.path(part), faults_path]
        if stamp.is_current():
            part_faults = read_faults(faults_path)
        else:
            usable, part_faults = DiskDict[tuple[Utterance, AudioInfo]](), []
            for each in usable_utterances(
                part,
                utterances,
                part_faults,
                max_seconds=module.max_seconds,
                max_bad_share=options.max_bad_share,
                num_jobs=options.num_jobs,
            ):
                usable[each[0].id] = each
            if stamp_path.exists():
                cause = _first_difference(usable.stream(), *outputs[:2])
                released = [(states(), module.language, *new) for new in ([], [READER_VERSION])]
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
        good[part] = utterances.size - len(part_faults)
    # Nothing is replaced until the whole corpus has passed.
    check_faults(
        faults, good, module, options.max_bad_share, out_dir / f"{module.corpus}_left_out.tsv"
    )

    if history:
        history.save()
    if pending:
        with replacing(out_dir, fix=FOREIGN_DATA_FIX) as draft:
            for part, usable, part_faults, stamp, _ in pending:
                write_manifest(draft / recordings.path(part).name, _recordings(usable.stream()))
                write_manifest(
                    draft / supervisions.path(part).name,
                    (_supervision(u, info, module) for u, info in usable.stream()),
                )
                write_faults(faults_file(draft, module.corpus, part), part_faults)
                stamp.clear()
            recordings.set_parts(None)
    for *_, stamp, outputs in pending:
        stamp.write(outputs)
    recordings.set_parts(sorted(by_part))
    if not pending:
        logger.info("The manifests in %s are up to date.", out_dir)


def _states(utterances: Part) -> Iterator[object]:
    return ((stamped_fields(u), file_state(u.audio)) for u in utterances)


def _normalized(utterance: Utterance, module: DataModule) -> Utterance:
    if not utterance.text:
        return utterance
    text, written = module.normalize(utterance.text), module.written(utterance.text)
    return utterance._replace(text=text, written=None if written == text else written)


def training_indexes(module: DataModule, work: WorkDir) -> list[ManifestIndex]:
    cuts = Manifests(work.fbank, module.corpus)
    parts = module.train_parts(cuts.parts())
    if not parts:
        raise UserError(
            f"{work.fbank} has no training part to learn from, only {', '.join(cuts.parts())}. "
            "Add one to the corpus; to decode with a model that you have, use --stop-stage 1."
        )
    return [ManifestIndex(cuts.path(part)) for part in parts]


def training_texts(module: DataModule, work: WorkDir) -> Transcripts:
    """Return the transcripts of the training parts, and none of dev or test."""
    indexes = training_indexes(module, work)
    return Transcripts(lambda: chain.from_iterable(index.texts() for index in indexes))


def _first_difference(
    usable: Iterable[tuple[Utterance, AudioInfo]], recordings: Path, supervisions: Path
) -> str | None:
    """The first difference between a part's scan and its stored manifests, if any."""
    lengths, segments = DiskDict[float](), DiskDict[dict[str, Any]]()
    try:
        stored = (record for record in read_manifest(recordings) if record["sources"])
        lengths.update((str(audio_path(record)), record["duration"]) for record in stored)
        segments.update((record["id"], record) for record in read_manifest(supervisions))
    except UserError:
        return "its manifests are missing or damaged"
    for utterance, info in usable:
        if (segment := segments.pop(utterance.id, None)) is None:
            return f"{utterance.id} was not in it"
        if (text := segment["text"]) != utterance.text:
            return f"the transcript of {utterance.id} reads {utterance.text!r}, not {text!r}"
        if segment.get("custom", {}).get("written", utterance.written) != utterance.written:
            return f"the case or punctuation of {utterance.id} has changed"
        now = info.samples / info.sample_rate
        before = lengths.get(str(utterance.audio), now)
        if abs(now - before) > length_tolerance(info.sample_rate):
            return f"{utterance.audio} lasts {now:.1f} s from the file's start, not {before:.1f} s"
        now, before = span_of(utterance, info)[1], segment["duration"]
        if abs(now - before) > length_tolerance(info.sample_rate):
            return f"{utterance.id} lasts {now:.1f} s, not {before:.1f} s"
    return f"{next(iter(segments))} is no longer in it" if segments else None


def _recordings(usable: Iterable[tuple[Utterance, AudioInfo]]) -> Iterator[dict[str, Any]]:
    """A record for each recording, where its first utterance stands."""
    seen, last = DiskDict[None](), None
    for utterance, info in usable:
        name = utterance.recording or utterance.id
        if name != last and name not in seen:
            seen[name] = None
            if utterance.in_shar:
                yield {"id": name, **utterance.in_shar["recording"]}
            else:
                yield recording_record(name, utterance.audio, info)
        last = name


def _supervision(utterance: Utterance, info: AudioInfo, module: DataModule) -> dict[str, Any]:
    start, duration = span_of(utterance, info)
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
