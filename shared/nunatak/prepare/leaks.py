"""Stage 1 leaves every training cut that shares audio with dev or test out of the manifests."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from nunatak.data.corpus import DataModule
from nunatak.data.cuts import Cut
from nunatak.data.fingerprint import VERSION
from nunatak.data.held_out import HeldOutAudio, held_out_parts, remember_leaks
from nunatak.data.workdir import Manifests
from nunatak.files import Stamp
from nunatak.prepare.faults import ALSO_HELD_OUT, Fault, read_faults, write_faults

logger = logging.getLogger(__name__)

PartCuts = Callable[[], Iterable[Cut]]  # yields a part's cuts, with their features


def find_leaks(
    module: DataModule, parts: Mapping[str, PartCuts], folder: Path, state: object, num_jobs: int
) -> list[Fault]:
    """Return a fault for each such cut. `state` changes whenever the cuts or their audio do."""
    held_out = held_out_parts(module, list(parts))
    listing = folder / f".{module.corpus}_held_out.faults"
    stamp = Stamp(listing.with_suffix(".done"), state, held_out, VERSION)
    if stamp.is_current():
        return read_faults(listing)
    stamp.clear()
    faults = []
    if held_out and (training := _training_parts(module, list(parts))):
        audio = HeldOutAudio(((parts[part](), folder) for part in held_out), num_jobs)
        for part in training:
            leaks = audio.leaks(parts[part](), folder)
            faults += [
                Fault(part, cut["id"], f"{cut['id']} and {leaks[row]}", ALSO_HELD_OUT)
                for row, cut in enumerate(parts[part]() if leaks else ())
                if row in leaks
            ]
    write_faults(listing, faults)
    stamp.write([listing])
    return faults


def _training_parts(module: DataModule, parts: Sequence[str]) -> list[str]:
    chosen = {*module.train_parts(parts), *(part for part in parts if part.startswith("train"))}
    return sorted(chosen - {*held_out_parts(module, parts)})


def spare_last_cuts(
    module: DataModule, leaks: Sequence[Fault], sizes: Mapping[str, int]
) -> list[Fault]:
    """Return the leaks to leave out. `sizes` has the number of cuts in each part.

    If they are the whole training set it stays, and training refuses it. Dev and test still decode.
    """
    if leaks and len(leaks) == sum(sizes[part] for part in _training_parts(module, list(sizes))):
        logger.warning(
            "All the training audio is in dev or test too, as in %s. This folder can be decoded, "
            "but not trained on.",
            leaks[0].place,
        )
        return []
    return list(leaks)


def vouch_for(module: DataModule, manifests: Manifests) -> None:
    """Record that the training manifests, as they are written, share no audio with dev or test."""
    parts = manifests.parts()
    if held_out := [manifests.path(part) for part in held_out_parts(module, parts)]:
        for part in _training_parts(module, parts):
            remember_leaks(manifests.path(part), held_out, {})
