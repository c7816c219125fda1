"""Acoustic fingerprints of cuts: stored by stage 1, or else computed once and cached."""

import functools
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.cuts import KALDI_FBANKS, Cut, archive_beside, load_features, load_samples
from nunatak.data.fingerprint import VERSION, fingerprint
from nunatak.data.index import index_folder
from nunatak.data.shar import tar_states
from nunatak.errors import UserError
from nunatak.files import atomic_write, digest, file_state

Fingerprints = dict[str, np.ndarray]


def _key(cut: Cut) -> str:
    return f"{cut['id']} {cut['duration']} {cut.get('features', {}).get('storage_key')}"


def _beside(archive: Path) -> Path:
    return archive.parent / f".index/{archive.name}.fingerprints-{VERSION}.npz"


def _save(path: Path, fingerprints: Fingerprints) -> None:
    lengths = [len(bits) for bits in fingerprints.values()]
    bits = np.concatenate([np.zeros(0, np.uint32), *fingerprints.values()])
    with atomic_write(path) as file:
        np.savez(file, keys=list(fingerprints), ends=np.cumsum(lengths, dtype=int), bits=bits)


@functools.lru_cache(64)
def _load(path: Path, state: object) -> Fingerprints:
    """`state` is only part of the cache's key. A missing or damaged file holds none."""
    with suppress(OSError, ValueError, EOFError, BadZipFile):
        stored = np.load(io.BytesIO(path.read_bytes()))
        pieces = np.split(stored["bits"], stored["ends"])
        return dict(zip(stored["keys"].tolist(), pieces, strict=False))
    return {}


def store_fingerprints(
    archive: Path, cuts: Sequence[Cut], matrices: Mapping[str, np.ndarray], config: FeatureConfig
) -> None:
    """Keep the fingerprints of an archive's cuts, while their features are still in memory."""
    _save(_beside(archive), {_key(cut): fingerprint(matrices[cut["id"]], config) for cut in cuts})


def _compute(cut: Cut, folder: Path) -> np.ndarray | None:
    """Return None if the cut cannot be read, which whoever needs it will report."""
    from nunatak.audio.mel import MelConfig  # This imports torch, which takes seconds.

    stored = cut.get("features", {})
    with suppress(UserError):
        if stored.get("type") in KALDI_FBANKS:
            config = FeatureConfig(stored["sampling_rate"], stored["num_features"])
        elif stored.get("type") == MelConfig.kind:
            config = MelConfig.for_rate(stored["sampling_rate"])
        else:
            config = FeatureConfig()
            return fingerprint(
                config.extract(load_samples(cut, folder, config.sample_rate)), config
            )
        return fingerprint(load_features(cut, folder), config)
    return None


def fingerprints_of(
    cuts: Sequence[Cut], folder: Path, num_jobs: int = 1
) -> list[np.ndarray | None]:
    """Return one for each of some cuts of a manifest in `folder`, or None if it cannot be read."""

    @functools.cache
    def of_archive(stored_path: str) -> Fingerprints:
        path = _beside(Path(archive_beside(str(folder), stored_path)))
        return _load(path, file_state(path))

    found = [of_archive(c.get("features", {}).get("storage_path", "")).get(_key(c)) for c in cuts]
    if all(bits is not None for bits in found):
        return found
    path = index_folder(folder) / f"fingerprints-{digest(VERSION, cuts, tar_states(cuts))}.npz"
    cached = _load(path, file_state(path))
    found = [cached.get(str(row)) if bits is None else bits for row, bits in enumerate(found)]
    if missing := [row for row, bits in enumerate(found) if bits is None]:
        with ThreadPoolExecutor(num_jobs) as pool:
            made = pool.map(lambda row: _compute(cuts[row], folder), missing)
            for row, bits in zip(missing, made, strict=True):
                found[row] = bits
        _save(path, {str(row): bits for row, bits in enumerate(found) if bits is not None})
    return found
