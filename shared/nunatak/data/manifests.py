"""Stage 1, first half: from a recipe's utterances to checked lhotse manifests."""

import gzip
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nunatak.config import option
from nunatak.data.audio import AudioError, AudioInfo, audio_info
from nunatak.data.corpus import AsrDataModule, Utterance
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, atomic_write, file_state, json_line, read_records, write_text
from nunatak.logs import progress_bar

logger = logging.getLogger(__name__)

NO_TRANSCRIPT = "the audio has no transcript"
FAULTS_SHOWN = 5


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
    module: AsrDataModule,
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
        if not good.get(part):
            fix = "Nothing is left of it. If the corpus is half unpacked, unpack it again."
        elif not counts[part]:
            continue
        elif not module.train_parts([part]):
            fix = (
                "Leaving them out would change the score. Restore the files or unpack the corpus "
                "again; to do without one, remove both its audio and its transcript."
            )
        elif counts[part] > max_bad_share * total:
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
    module: AsrDataModule,
    corpus_dir: Path,
    parts: Sequence[str],
    out_dir: Path,
    options: StageOneOptions,
) -> None:
    """Write `CORPUS_recordings_PART` and `CORPUS_supervisions_PART`, unless they are current."""
    if not corpus_dir.is_dir():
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
        states = [(u, file_state(u.audio)) for u in utterances]
        stamp = Stamp(out_dir / f".{module.corpus}_{part}.done", states, module.language)
        faults_path = faults_file(out_dir, module.corpus, part)
        if stamp.is_current():
            part_faults = read_faults(faults_path)
        else:
            usable, part_faults = _inspect(part, utterances, options.num_jobs)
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
        write_manifest(
            recordings.path(part), (recording_record(u.id, u.audio, i) for u, i in usable)
        )
        write_manifest(supervisions.path(part), (_supervision(*pair, module) for pair in usable))
        write_faults(faults_file(out_dir, module.corpus, part), part_faults)
        outputs = [recordings.path(part), supervisions.path(part)]
        stamp.write([*outputs, faults_file(out_dir, module.corpus, part)])
    recordings.set_parts(sorted(by_part))
    if not pending:
        logger.info("The manifests in %s are up to date.", out_dir)


def training_texts(module: AsrDataModule, work: WorkDir) -> list[str]:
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
    part: str, utterances: Sequence[Utterance], num_jobs: int
) -> tuple[list[tuple[Utterance, AudioInfo]], list[Fault]]:
    def probe(utterance: Utterance) -> AudioInfo | Fault:
        source = utterance.source or str(utterance.audio)
        if utterance.text is None:
            return Fault(part, utterance.id, str(utterance.audio), NO_TRANSCRIPT)
        if not utterance.audio.exists():
            return Fault(
                part, utterance.id, source, f"the transcript has no audio, {utterance.audio}"
            )
        if not utterance.text and part.startswith("train"):
            return Fault(part, utterance.id, source, "the transcript is empty")
        try:
            return audio_info(utterance.audio)
        except AudioError as error:
            return Fault(part, utterance.id, str(utterance.audio), error.cause)

    for first, second in zip(utterances, utterances[1:], strict=False):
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


def _supervision(utterance: Utterance, info: AudioInfo, module: AsrDataModule) -> dict[str, Any]:
    return {
        "id": utterance.id,
        "recording_id": utterance.id,
        "start": 0.0,
        "duration": info.samples / info.sample_rate,
        "channel": 0 if info.channels == 1 else list(range(info.channels)),
        "text": utterance.text,
        **({"language": module.language} if module.language else {}),
        "speaker": utterance.speaker,
    }
