"""Stage 1, second half: features, in shards that run in parallel and survive an interruption."""

import logging
import math
import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from lhotse import Features, LilcomChunkyWriter

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioError, audio_info
from nunatak.data.corpus import DataModule, find_files
from nunatak.data.cuts import Cut, load_samples, read_manifest
from nunatak.data.workdir import MUSAN_MANIFEST, Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, file_state, locked, write_text
from nunatak.logs import progress_bar
from nunatak.prepare.manifests import (
    Fault,
    StageOneOptions,
    check_faults,
    faults_file,
    read_faults,
    recording_record,
    show_faults,
    write_faults,
    write_manifest,
)
from nunatak.ranks.process import die_with_parent, stop_signals_held

logger = logging.getLogger(__name__)

SHARD_SECONDS = 1800  # of audio: a few seconds of work, and about 17 MB
NOISE_WINDOW_SECONDS = 10


@dataclass(frozen=True)
class _Shard:
    part: str
    archive: Path
    cuts: list[Cut]
    config: FeatureConfig
    stamp: Stamp

    @property
    def manifest(self) -> Path:
        return self.archive.with_name(f".{self.archive.stem}.jsonl.gz")

    @property
    def faults(self) -> Path:
        return self.archive.with_name(f".{self.archive.stem}.faults")


def _group(cuts: Iterable[Cut]) -> Iterator[list[Cut]]:
    members: list[Cut] = []
    seconds = 0.0
    for cut in cuts:
        before, seconds = seconds, seconds + cut["duration"]
        if members and seconds // SHARD_SECONDS != before // SHARD_SECONDS:
            yield members
            members = []
        members.append(cut)
    if members:
        yield members


def _shard(part: str, number: int, cuts: list[Cut], folder: Path, config: FeatureConfig) -> _Shard:
    states = [file_state(Path(cut["recording"]["sources"][0]["source"])) for cut in cuts]
    stamp = Stamp(folder / f".feats-{number}.done", cuts, states, config)
    return _Shard(part, folder / f"feats-{number}.lca", cuts, config, stamp)


def _split(part: str, cuts: Iterable[Cut], folder: Path, config: FeatureConfig) -> list[_Shard]:
    return [_shard(part, n, members, folder, config) for n, members in enumerate(_group(cuts))]


def _extract(shard: _Shard) -> int:
    """Another machine may be at the same shard, as when Slurm starts a task again."""
    lock = shard.archive.with_name(f".{shard.archive.stem}.lock")
    with locked(lock, wait_seconds=math.inf, busy=""):
        if not shard.stamp.is_current():
            _write_shard(shard)
    return len(shard.cuts)


def _write_shard(shard: _Shard) -> None:
    shard.stamp.clear()
    done, faults = [], []
    with LilcomChunkyWriter(shard.archive) as writer:
        for cut in shard.cuts:
            try:
                samples = load_samples(cut, shard.archive.parent.parent, shard.config.sample_rate)
            except AudioError as error:
                faults.append(Fault(shard.part, cut["id"], str(error.path), error.cause))
                continue
            matrix = shard.config.extract(samples)
            features = Features(
                type=shard.config.kind,
                num_frames=len(matrix),
                num_features=shard.config.num_mel_bins,
                frame_shift=1 / shard.config.frames_per_second,
                sampling_rate=shard.config.sample_rate,
                start=cut["start"],
                duration=cut["duration"],
                storage_type=writer.name,
                storage_path=writer.storage_path,
                storage_key=writer.write(cut["id"], matrix),
                channels=cut["channel"],
            )
            done.append({**cut, "features": features.to_dict()})
        writer.file.flush()
        os.fsync(writer.file.fileno())
    write_manifest(shard.manifest, done)
    write_faults(shard.faults, faults)
    shard.stamp.write([shard.archive, shard.manifest, shard.faults])


def _start_worker(parent_id: int) -> None:
    die_with_parent(parent_id)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _extract_all(shards: Sequence[_Shard], num_jobs: int) -> None:
    with progress_bar("fbank", sum(len(shard.cuts) for shard in shards), " cuts") as bar:
        # Starting a process costs about as much as a shard, so a small job stays in this one.
        if min(num_jobs, len(shards) // 2) <= 1:
            for shard in shards:
                bar.update(_extract(shard))
            return
        # A forked child would hang in any thread pool that this process has used.
        context = multiprocessing.get_context("spawn")
        jobs = min(num_jobs, len(shards) // 2)
        pool = ProcessPoolExecutor(jobs, context, _start_worker, (os.getpid(),))
        try:
            with stop_signals_held():
                futures = [pool.submit(_extract, shard) for shard in shards]
            for future in as_completed(futures):
                bar.update(future.result())
        except BrokenProcessPool:
            raise UserError(
                "a feature worker was killed, perhaps for memory. Run again with fewer --num-jobs; "
                "finished shards are kept."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _merge(shards: Sequence[_Shard], path: Path) -> None:
    """Join the shards' manifests, and leave the file alone if it is current."""
    stamp = Stamp(path.with_name(f".{path.name}.done"), [file_state(s.manifest) for s in shards])
    if not stamp.is_current():
        write_manifest(path, (cut for shard in shards for cut in read_manifest(shard.manifest)))
        stamp.write([path])


def _cut(name: str, recording: Cut, start: float, duration: float, supervisions: list[Cut]) -> Cut:
    is_mono = len(recording["channel_ids"]) == 1
    return {
        "id": name,
        "start": start,
        "duration": duration,
        "channel": 0 if is_mono else recording["channel_ids"],
        "supervisions": supervisions,
        "recording": recording,
        "type": "MonoCut" if is_mono else "MultiCut",
    }


def _speech_cuts(folder: Path, corpus: str, part: str) -> Iterator[Cut]:
    recordings = {
        r["id"]: r for r in read_manifest(Manifests(folder, corpus, "recordings").path(part))
    }
    for segment in read_manifest(Manifests(folder, corpus, "supervisions").path(part)):
        recording = recordings[segment["recording_id"]]
        within_cut = {**segment, "start": 0.0}
        cut = _cut(segment["id"], recording, segment["start"], segment["duration"], [within_cut])
        is_mono = isinstance(segment["channel"], int)  # perhaps one side of a call
        yield cut | {"channel": segment["channel"], "type": "MonoCut"} if is_mono else cut


def _feature_folder(work: WorkDir, corpus: str, part: str) -> Path:
    return work.fbank / f"{corpus}_feats_{part}"


def extract_share(module: DataModule, work: WorkDir, task: int, tasks: int, num_jobs: int) -> None:
    """The shards of task `task`, from 1, of `tasks`. `extract_corpus` later joins them."""
    corpus, config = module.corpus, module.feature_config(work)
    groups = (
        (part, number, cuts)
        for part in Manifests(work.manifests, corpus, "recordings").parts()
        for number, cuts in enumerate(_group(_speech_cuts(work.manifests, corpus, part)))
    )
    shards = [
        _shard(part, number, cuts, _feature_folder(work, corpus, part), config)
        for part, number, cuts in islice(groups, task - 1, None, tasks)
    ]
    if pending := [shard for shard in shards if not shard.stamp.is_current()]:
        Manifests(work.fbank, corpus).set_parts(None)
        _extract_all(pending, num_jobs)
    logger.info(
        "Task %d of %d made %d shards, and found %d done. When all tasks have ended, run "
        "prepare.sh without --features.",
        *(task, tasks, len(pending), len(shards) - len(pending)),
    )


def extract_corpus(module: DataModule, work: WorkDir, options: StageOneOptions) -> None:
    """Write `fbank/CORPUS_cuts_PART.jsonl.gz` with its features, and print a summary."""
    corpus, config = module.corpus, module.feature_config(work)
    parts = Manifests(work.manifests, corpus, "recordings").parts()
    output = Manifests(work.fbank, corpus)
    shards = {
        part: _split(
            part,
            _speech_cuts(work.manifests, corpus, part),
            _feature_folder(work, corpus, part),
            config,
        )
        for part in parts
    }
    pending = [shard for part in parts for shard in shards[part] if not shard.stamp.is_current()]
    if pending:
        output.set_parts(None)
        _extract_all(pending, options.num_jobs)
    else:
        logger.info("The features in %s are up to date.", work.fbank)

    faults, seconds = [], {}
    for part in parts:
        late = [fault for shard in shards[part] for fault in read_faults(shard.faults)]
        faults += read_faults(faults_file(work.manifests, corpus, part)) + late
        lost = {fault.id for fault in late}
        seconds[part] = [c["duration"] for s in shards[part] for c in s.cuts if c["id"] not in lost]
    listing = work.manifests / f"{corpus}_left_out.tsv"
    check_faults(
        faults,
        {part: len(s) for part, s in seconds.items()},
        module,
        options.max_bad_share,
        listing,
    )
    for part in parts:
        _merge(shards[part], output.path(part))
    output.set_parts(parts)

    summary = _summary(seconds, Counter(fault.part for fault in faults))
    write_text(work.fbank / f"{corpus}_summary.txt", summary + "\n")
    logger.info("%s", summary)
    if faults:
        logger.warning(
            "%d utterances were left out:\n%s", len(faults), show_faults(faults, listing)
        )


def _summary(seconds: dict[str, list[float]], left_out: Counter[str]) -> str:
    lines = [f"{'part':<18}{'cuts':>8}{'hours':>9}  shortest   median  longest  left out"]
    for part, lengths in seconds.items():
        spread = "".join(f"{x:7.2f} s" for x in (min(lengths), np.median(lengths), max(lengths)))
        hours = sum(lengths) / 3600
        lines.append(f"{part:<18}{len(lengths):>8}{hours:>9.2f} {spread}{left_out[part]:>10}")
    return "\n".join(lines)


def extract_noise(musan_dir: Path, work: WorkDir, config: FeatureConfig, num_jobs: int) -> None:
    """Write `fbank/musan_cuts.jsonl.gz`: MUSAN, or any folder of WAV files, in short windows."""
    if not musan_dir.is_dir():
        raise UserError(f"{musan_dir}: there is no such folder. Check --musan-dir.")
    cuts = []
    for name, path in find_files(musan_dir, ".wav").items():
        try:
            recording = recording_record(name, path, audio_info(path))
        except AudioError as error:
            logger.warning("%s: %s, so this noise is left out.", path, error.cause)
            continue
        for start in range(0, max(1, int(recording["duration"])), NOISE_WINDOW_SECONDS):
            duration = min(NOISE_WINDOW_SECONDS, recording["duration"] - start)
            cuts.append(_cut(f"{name}-{start}", recording, start, duration, []))
    if not cuts:
        raise UserError(f"{musan_dir} holds no readable WAV files. Check --musan-dir.")
    shards = _split("musan", cuts, work.fbank / "musan_feats", config)
    if pending := [shard for shard in shards if not shard.stamp.is_current()]:
        (work.fbank / MUSAN_MANIFEST).unlink(missing_ok=True)
        _extract_all(pending, num_jobs)
    for fault in [fault for shard in shards for fault in read_faults(shard.faults)]:
        logger.warning("%s: %s, so this noise is left out.", fault.place, fault.cause)
    _merge(shards, work.fbank / MUSAN_MANIFEST)
    logger.info("Noise: %.2f hours from %s", sum(cut["duration"] for cut in cuts) / 3600, musan_dir)
