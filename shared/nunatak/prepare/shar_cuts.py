"""Writes the cuts of a part that lies in Shar folders. No features are computed or copied."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.cuts import Cut, audio_checksums_path, features_fit
from nunatak.data.shar import STORAGE
from nunatak.errors import UserError
from nunatak.files import Stamp, digest, json_line, write_text
from nunatak.prepare.leaks import PartCuts
from nunatak.prepare.records import write_manifest

logger = logging.getLogger(__name__)


def lies_in_shar(cut: Cut) -> bool:
    return all(source["type"] == STORAGE for source in cut["recording"]["sources"])


def _stored_features(cut: Cut) -> Any:
    """Take the Shar's features out of the supervision, where the manifests have carried them."""
    return cut["supervisions"][0].get("custom", {}).pop("features", None)


def with_usable_features(part: str, cuts: PartCuts, config: FeatureConfig) -> PartCuts:
    """The cuts keep the Shar's own features if all of those fit, and else only their audio."""
    all_fit = all(features_fit(_stored_features(cut), config) for cut in cuts())

    def usable() -> Iterator[Cut]:
        for cut in cuts():
            features = _stored_features(cut)
            yield cut | {"features": features} if all_fit else cut

    if all_fit:
        return usable
    if not all(cut["recording"]["sources"] for cut in cuts()):
        stored = map(_stored_features, cuts())
        other: Cut = next((each for each in stored if each and not features_fit(each, config)), {})
        raise UserError(
            f"{other.get('storage_path', part).partition('#')[0]}: this Shar has no audio, and its "
            f"features are not the {config.num_mel_bins} filterbanks of 10 ms at "
            f"{config.sample_rate} Hz that are needed. Check --sample-rate, or export the Shar "
            "with its recordings."
        )
    logger.info("%s stays in its Shar files, and its features are computed as it is read.", part)
    return usable


def write_shar_cuts(cuts: PartCuts, path: Path) -> None:
    stamp = Stamp(path.with_name(f".{path.name}.done"), iter(cuts()))
    if not stamp.is_current():
        write_manifest(path, cuts())
        # The members' offsets change with their sizes, so they stand in for a hash of terabytes.
        places = (
            each.get("source", each.get("storage_path", "")).partition("#")[2]
            for cut in cuts()
            for each in [*cut["recording"]["sources"], cut.get("features", {})]
        )
        write_text(audio_checksums_path(path), json_line({"now": digest(places)}))
        stamp.write([path, audio_checksums_path(path)])
