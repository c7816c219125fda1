"""Writes the cuts of a part that lies in Shar folders. No features are computed or copied."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.cuts import Cut, audio_checksums_path, features_fit
from nunatak.data.shar import STORAGE
from nunatak.errors import UserError
from nunatak.files import Stamp, digest, json_line, write_text
from nunatak.prepare.records import write_manifest

logger = logging.getLogger(__name__)


def lies_in_shar(cut: Cut) -> bool:
    return all(source["type"] == STORAGE for source in cut["recording"]["sources"])


def with_usable_features(part: str, cuts: Sequence[Cut], config: FeatureConfig) -> list[Cut]:
    """The cuts keep the Shar's own features if all of those fit, and else only their audio."""
    stored = [cut["supervisions"][0].get("custom", {}).pop("features", None) for cut in cuts]
    if all(features_fit(features, config) for features in stored):
        return [cut | {"features": features} for cut, features in zip(cuts, stored, strict=True)]
    if not all(cut["recording"]["sources"] for cut in cuts):
        other: Cut = next((each for each in stored if each and not features_fit(each, config)), {})
        raise UserError(
            f"{other.get('storage_path', part).partition('#')[0]}: this Shar has no audio, and its "
            f"features are not the {config.num_mel_bins} filterbanks of 10 ms at "
            f"{config.sample_rate} Hz that are needed. Check --sample-rate, or export the Shar "
            "with its recordings."
        )
    logger.info("%s stays in its Shar files, and its features are computed as it is read.", part)
    return list(cuts)


def write_shar_cuts(cuts: Sequence[Cut], path: Path) -> None:
    stamp = Stamp(path.with_name(f".{path.name}.done"), iter(cuts))
    if not stamp.is_current():
        write_manifest(path, cuts)
        # The members' offsets change with their sizes, so they stand in for a hash of terabytes.
        places = (
            each.get("source", each.get("storage_path", "")).partition("#")[2]
            for cut in cuts
            for each in [*cut["recording"]["sources"], cut.get("features", {})]
        )
        write_text(audio_checksums_path(path), json_line({"now": digest(places)}))
        stamp.write([path, audio_checksums_path(path)])
