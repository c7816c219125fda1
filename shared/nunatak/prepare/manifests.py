"""Stage 1, first half: from a recipe's utterances to checked lhotse manifests."""

import functools
import gzip
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.audio.io import AudioError, AudioInfo, audio_info
from nunatak.config import option
from nunatak.data.corpus import DataModule, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, atomic_write, file_state, json_line, read_records, write_text
from nunatak.logs import progress_bar
from nunatak.prepare.piped_audio import run_commands

logger = logging.getLogger(__name__)

NO_TRANSCRIPT = "the audio has no transcript"
FAULTS_SHOWN = 5
END_TOLERANCE = 0.1  # seconds by which a rounded time may pass the audio's end


@dataclass(frozen=True)
class StageOneOptions:
    max_bad_share: float = option(
        0.02, "Largest share of a training part to leave out as unreadable", at_least=0, at_most=1
    )
    num_jobs: int = option(1, "Processes", at_least=1)


class Fault(NamedTuple):
    part: str
    id: str
    place: str  # a file, or file:line
    cause: str


def write_manifest(path: Path, records: Iterable[dict[str, Any]]) -> None:
    # With no name and no time in the header, the same records give the same bytes.
    with atomic_write(path) as file, gzip.GzipFile("", "wb", 4, file, mtime=0) as zipped:
        for record in records:
            zipped.write(json_line(record).encode())


def write_faults(path: Path, faults: Iterable[Fault]) -> None:
    write_text(path, "".join(json_line(fault._asdict()) for fault in faults))


def read_faults(path: Path) -> list[Fault]:
    return [Fault(**record) for record in read_records(path)]


def check_faults(
    faults: Sequence[Fault],
    good: Mapping[str, int],
    module: DataModule,
    max_bad_share: float,
    listing: Path,
) -> None:
    """List all faults in a file, and stop unless they can be left out.

    A few training utterances can. One of dev or test cannot, since that would change the score.
    """
    write_text(listing, "".join(f"{f.part}\t{f.id}\t{f.place}\t{f.cause}\n" for f in faults))
    expected = NO_TRANSCRIPT if module.has_untranscribed_audio else None
    counts = Counter(fault.part for fault in faults if fault.cause != expected)
    for part in sorted({*counts, *good}):
        total = counts[part] + good.get(part, 0)
        limit = max_bad_share * total
        if module.is_users_own:
            if module.train_parts([part]) and counts[part] <= min(total - 1, limit):
                continue
            if counts[part]:
                raise UserError(
                    f"{len(faults)} utterances cannot be used:\n{show_faults(faults, listing)}\n"
                    "Fix or remove them. Only in training can some be left out, up to "
                    f"--max-bad-share {max_bad_share:g}; {part} has {counts[part]} in {total}."
                )
        if not good.get(part):
            fix = "Nothing is left of it. If the corpus is half unpacked, unpack it again."
        elif not counts[part]:
            continue
        elif not module.train_parts([part]):
            fix = (
                "Leaving them out would change the score. Restore the files or unpack the corpus "
                "again; to do without one, remove both its audio and its transcript."
            )
        elif counts[part] > limit:
            fix = (
                "If the corpus is half unpacked, unpack it again. To train without them, raise "
                f"--max-bad-share from {max_bad_share:g}."
            )
        else:
            continue
        of_part = [f for f in faults if f.part == part and (f.cause != expected or not total)]
        raise UserError(
            f"{part}: {len(of_part)} of {total or len(of_part)} utterances cannot be used:\n"
            f"{show_faults(of_part, listing)}\n{fix}"
        )


def show_faults(faults: Sequence[Fault], listing: Path) -> str:
    lines = [f"  {fault.place}: {fault.cause}" for fault in faults[:FAULTS_SHOWN]]
    return "\n".join([*lines, f"  All are listed in {listing}"])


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
        stamp = Stamp(out_dir / f".{module.corpus}_{part}.done", states, module.language)
        faults_path = faults_file(out_dir, module.corpus, part)
        if stamp.is_current():
            part_faults = read_faults(faults_path)
        else:
            usable, part_faults = _inspect(part, utterances, module.max_seconds, options.num_jobs)
            pending.append((part, usable, part_faults, stamp))
        faults += part_faults
        good[part] = len(utterances) - len(part_faults)
    # Nothing is replaced until the whole corpus has passed.
    check_faults(
        faults, good, module, options.max_bad_share, out_dir / f"{module.corpus}_left_out.tsv"
    )

    for part, usable, part_faults, stamp in pending:
        recordings.set_parts(None)
        stamp.clear()
        audio = {u.recording or u.id: (u.audio, info) for u, info in usable}
        write_manifest(recordings.path(part), (recording_record(k, *v) for k, v in audio.items()))
        write_manifest(supervisions.path(part), (_supervision(*pair, module) for pair in usable))
        write_faults(faults_file(out_dir, module.corpus, part), part_faults)
        outputs = [recordings.path(part), supervisions.path(part)]
        stamp.write([*outputs, faults_file(out_dir, module.corpus, part)])
    recordings.set_parts(sorted(by_part))
    if not pending:
        logger.info("The manifests in %s are up to date.", out_dir)


def training_texts(module: DataModule, work: WorkDir) -> list[str]:
    """The transcripts of the training parts, and none of dev or test."""
    cuts = Manifests(work.fbank, module.corpus)
    parts = module.train_parts(cuts.parts())
    if not parts:
        raise UserError(
            f"{work.fbank} has no training part to learn from, only {', '.join(cuts.parts())}. "
            "Add one to the corpus; to decode with a model that you have, use --stop-stage 1."
        )
    return [cut_text(cut) for part in parts for cut in read_manifest(cuts.path(part))]


def faults_file(folder: Path, corpus: str, part: str) -> Path:
    return folder / f".{corpus}_{part}.faults"


def _inspect(
    part: str, utterances: Sequence[Utterance], max_seconds: float, num_jobs: int
) -> tuple[list[tuple[Utterance, AudioInfo]], list[Fault]]:
    info_of = functools.lru_cache(1024)(audio_info)  # segments share their recording

    def probe(utterance: Utterance) -> AudioInfo | Fault:
        source = utterance.source or str(utterance.audio)
        if utterance.fault:
            return Fault(part, utterance.id, source, utterance.fault)
        if utterance.text is None:
            return Fault(part, utterance.id, str(utterance.audio), NO_TRANSCRIPT)
        if not utterance.audio.exists():
            return Fault(
                part, utterance.id, source, f"the transcript has no audio, {utterance.audio}"
            )
        if not utterance.text and part.startswith("train"):
            return Fault(part, utterance.id, source, "the transcript is empty")
        try:
            info = info_of(utterance.audio)
        except AudioError as error:
            return Fault(part, utterance.id, str(utterance.audio), error.cause)
        cause = _span_fault(utterance, info, max_seconds)
        return Fault(part, utterance.id, source, cause) if cause else info

    for first, second in pairwise(u for u in utterances if not u.fault):
        if first.id == second.id:
            raise UserError(
                f"{second.source or second.audio}: the id {second.id} is also at "
                f"{first.source or first.audio}. Remove one of the two."
            )
    usable, faults = [], []
    bar = progress_bar(f"checking {part}", len(utterances), " files")
    with ThreadPoolExecutor(num_jobs) as pool, bar:
        for utterance, result in zip(utterances, pool.map(probe, utterances), strict=True):
            if isinstance(result, Fault):
                faults.append(result)
            else:
                usable.append((utterance, result))
            bar.update()
    return usable, faults


def _span(utterance: Utterance, info: AudioInfo) -> tuple[float, float]:
    """Start and duration in seconds, on whole samples and within the audio."""
    first, last = round(utterance.start * info.sample_rate), info.samples
    if utterance.end is not None:
        last = min(last, round(utterance.end * info.sample_rate))
    return first / info.sample_rate, (last - first) / info.sample_rate


def _span_fault(utterance: Utterance, info: AudioInfo, max_seconds: float) -> str | None:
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
    return None


# These write lhotse's records directly: importing it would triple the time of a rerun.
def recording_record(name: str, path: Path, info: AudioInfo) -> dict[str, Any]:
    channels = list(range(info.channels))
    return {
        "id": name,
        "sources": [{"type": "file", "channels": channels, "source": str(path)}],
        "sampling_rate": info.sample_rate,
        "num_samples": info.samples,
        "duration": info.samples / info.sample_rate,
        "channel_ids": channels,
    }


def _supervision(utterance: Utterance, info: AudioInfo, module: DataModule) -> dict[str, Any]:
    start, duration = _span(utterance, info)
    all_channels = 0 if info.channels == 1 else list(range(info.channels))
    return {
        "id": utterance.id,
        "recording_id": utterance.recording or utterance.id,
        "start": start,
        "duration": duration,
        "channel": all_channels if utterance.channel is None else utterance.channel,
        "text": utterance.text,
        **({"language": module.language} if module.language else {}),
        **({"speaker": utterance.speaker} if utterance.speaker else {}),
    }
