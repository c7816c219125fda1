"""Computes the features of one shard of cuts, and of many shards in parallel."""

import functools
import math
import multiprocessing
import os
import signal
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioError
from nunatak.data.corpus import MODEL_LABELLED
from nunatak.data.cut_fingerprints import store_fingerprints
from nunatak.data.cuts import Cut, load_samples, read_manifest
from nunatak.data.workdir import FOREIGN_DATA_FIX
from nunatak.errors import UserError
from nunatak.files import (
    Stamp,
    content_hash,
    digest,
    file_state,
    json_line,
    locked,
    read_records,
    write_text,
    writing_to,
)
from nunatak.files.disk_dict import DiskDict
from nunatak.files.draft import replacing
from nunatak.logs import progress_bar
from nunatak.prepare.faults import SILENT, Fault, write_faults
from nunatak.prepare.manifests import READER_VERSION
from nunatak.prepare.migrations import cancelling_file, holds_features
from nunatak.prepare.records import audio_path, features_record, write_manifest
from nunatak.runtime.migrations.checkpoints import FORMAT_1_CHECKSUM
from nunatak.runtime.ranks.process import die_with_parent, stop_signals_held
from nunatak.runtime.ranks.shared_memory import needs_shared_memory

# Cuts decoded before their features are computed. Alternating FFmpeg and torch thrashes the cache.
_CUTS_AT_ONCE = 32
_LEAST_SWING_OF_SPEECH = 1.4  # Dynamic range in the natural log of power: 6 dB.


@dataclass(slots=True)
class ShardFiles:
    """A feature archive, and the hidden files that describe it."""

    folder: Path
    number: int

    def _hidden(self, suffix: str) -> Path:
        return self.folder / f".feats-{self.number}.{suffix}"

    @property
    def archive(self) -> Path:
        return self.folder / f"feats-{self.number}.lca"

    @property
    def manifest(self) -> Path:
        return self._hidden("jsonl.gz")

    @property
    def faults(self) -> Path:
        return self._hidden("faults")

    @property
    def checksums(self) -> Path:
        return self._hidden("audio")


class Shard(ShardFiles):
    """Cuts whose features share one archive."""

    def __init__(
        self, *, part: str, number: int, cuts: list[Cut], folder: Path, config: FeatureConfig
    ) -> None:
        super().__init__(folder, number)
        self.part, self.cuts, self.config = part, cuts, config
        self._fbank = folder.parent
        inputs = (cuts, [file_state(audio_path(cut["recording"])) for cut in cuts], config)
        self.stamp = Stamp(self._hidden("done"), *inputs, READER_VERSION)
        self.format_1_stamp = Stamp(self._hidden("done"), *inputs)

    def extract(self) -> int:
        """Compute the features unless they are current, and return the number of cuts."""
        # Another machine may be at the same shard, as when Slurm starts a task again.
        with locked(self._hidden("lock"), wait_seconds=math.inf, busy=""):
            if not self.stamp.is_current():
                self._write()
        return len(self.cuts)

    def adopt(self) -> Path | None:
        """Mark features of format 1 as current, or return a file that it misread."""
        if path := cancelling_file(_in_reading_order(self.cuts), self._fbank):
            return path
        checksum = _audio_checksum(list(read_manifest(self.manifest)))
        write_text(self.checksums, json_line({"now": checksum, FORMAT_1_CHECKSUM: checksum}))
        self._finish()
        return None

    def _write(self) -> None:
        self.stamp.clear()
        matrices, faults = self._compute()
        cuts = [cut for cut in self.cuts if cut["id"] in matrices]
        checksums = {"now": _audio_checksum(cuts)}
        if earlier := read_records(self.checksums):
            checksums = earlier[0] | checksums
        elif self.manifest.exists():  # A shard of format 1. 0 stands for audio that is gone.
            is_same = holds_features(self.manifest, self._fbank, matrices)
            checksums[FORMAT_1_CHECKSUM] = checksums["now"] if is_same else 0
        write_text(self.checksums, json_line(checksums))
        stored = self._store(cuts, matrices)
        store_fingerprints(self.archive, stored, matrices, self.config)
        write_manifest(self.manifest, stored)
        write_faults(self.faults, faults)
        self._finish()

    def _compute(self) -> tuple[dict[str, np.ndarray], list[Fault]]:
        """Return the features by cut id, and the cuts whose audio cannot be read."""
        matrices: dict[str, np.ndarray] = {}
        faults, cuts = [], _in_reading_order(self.cuts)
        for first in range(0, len(cuts), _CUTS_AT_ONCE):
            audio = {}
            for cut in cuts[first : first + _CUTS_AT_ONCE]:
                try:
                    audio[cut["id"]] = load_samples(cut, self._fbank, self.config.sample_rate)
                except AudioError as error:
                    place, cause = str(error.path), error.cause
                    faults.append(Fault(part=self.part, id=cut["id"], place=place, cause=cause))
            matrices |= {name: self.config.extract(samples) for name, samples in audio.items()}
        for cut in cuts if self.part == MODEL_LABELLED else ():
            # A pseudo-label can have a high confidence even on silence.
            if cut["id"] in matrices and _is_steady(matrices[cut["id"]]):
                del matrices[cut["id"]]
                place = str(audio_path(cut["recording"]))
                faults.append(Fault(part=self.part, id=cut["id"], place=place, cause=SILENT))
        return matrices, faults

    def _finish(self) -> None:
        self.stamp.write([self.archive, self.manifest, self.faults, self.checksums])

    def _store(self, cuts: list[Cut], matrices: dict[str, np.ndarray]) -> list[Cut]:
        """Write the archive, and return the cuts with the place of their features."""
        from lhotse import LilcomChunkyWriter  # This imports torch, which takes seconds.

        stored = []
        with (
            replacing(self.archive.parent, fix=FOREIGN_DATA_FIX) as draft,
            writing_to(self.archive),
            LilcomChunkyWriter(draft / self.archive.name) as writer,
        ):
            for cut in cuts:
                matrix = matrices[cut["id"]]
                features = features_record(cut, len(matrix), self.config) | {
                    "storage_type": writer.name,
                    "storage_path": str(self.archive),
                    "storage_key": writer.write(cut["id"], matrix),
                }
                stored.append({**cut, "features": features})
        return stored


def _is_steady(features: np.ndarray) -> bool:
    """Whether log-mel frames have less dynamic range than speech."""
    levels = np.convolve(np.logaddexp.reduce(features, axis=1), np.ones(5) / 5, "valid")
    return bool(np.ptp(levels) < _LEAST_SWING_OF_SPEECH)


def _in_reading_order(cuts: list[Cut]) -> list[Cut]:
    """Sort each recording's cuts from front to back, so that it is decoded once for them all."""
    return sorted(cuts, key=lambda cut: (cut["recording"]["id"], cut["start"]))


@functools.lru_cache(1024)  # Many segments may share one recording.
def _file_checksum(path: Path, state: object) -> str:
    """Hash a file. `state` is only part of the cache's key, so that a changed file is read anew."""
    return content_hash(path)


def _audio_checksum(cuts: list[Cut]) -> int:
    """Hash the bytes of the cuts' files, and the cuts' places in them.

    The result is a sum over cuts, so the total of a part does not depend on how shards divide it.
    """
    total = 0
    for cut in cuts:
        path = audio_path(cut["recording"])
        content = _file_checksum(path, file_state(path))
        total += int(digest(cut["id"], content, cut["start"], cut["channel"]), 16)
    return total


def _start_worker(parent_id: int) -> None:
    die_with_parent(parent_id)
    import torch

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def extract_shards(shards: DiskDict[Shard], num_cuts: int, num_jobs: int) -> None:
    # Starting a process costs about as much as a shard, so a small job stays in this one.
    jobs = min(num_jobs, len(shards) // 2)
    with progress_bar("fbank", num_cuts, " cuts") as bar:
        if jobs <= 1:
            for shard in shards.stream():
                bar.update(shard.extract())
            return
        # A forked child would hang in any thread pool that this process has used.
        context = multiprocessing.get_context("spawn")
        with needs_shared_memory("--num-jobs 1"):
            pool = ProcessPoolExecutor(jobs, context, _start_worker, (os.getpid(),))
        try:
            waiting, running = shards.stream(), set[Future[int]]()
            while True:  # Only a few shards are in memory at a time.
                with stop_signals_held():
                    running |= {
                        pool.submit(shard.extract)
                        for shard in islice(waiting, 2 * jobs - len(running))
                    }
                if not running:
                    break
                done, running = wait(running, return_when=FIRST_COMPLETED)
                bar.update(sum(future.result() for future in done))
        except BrokenProcessPool:
            raise UserError(
                "a feature worker was killed, perhaps for memory. Run again with fewer --num-jobs; "
                "finished shards are kept."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
