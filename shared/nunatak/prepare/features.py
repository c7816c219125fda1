"""Feature extraction for stage 1, in shards that survive an interruption."""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioError, audio_info, holds_audio
from nunatak.data.corpus import DataModule, walk_files
from nunatak.data.cuts import Cut, audio_checksums_path, read_manifest
from nunatak.data.shar import tar_states
from nunatak.data.workdir import FOREIGN_DATA_FIX, MUSAN_MANIFEST, Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, digest, file_state, json_line, read_records, write_text
from nunatak.files.ownership import refuse_foreign, remove_own
from nunatak.logs import progress_bar
from nunatak.prepare.faults import check_faults, faults_file, list_faults, read_faults, show_faults
from nunatak.prepare.leaks import PartCuts, find_leaks, spare_last_cuts, vouch_for
from nunatak.prepare.manifests import StageOneOptions
from nunatak.prepare.records import all_channels, cut_record, recording_record, write_manifest
from nunatak.prepare.shar_cuts import lies_in_shar, with_usable_features, write_shar_cuts
from nunatak.prepare.shards import Shard, extract_shards

logger = logging.getLogger(__name__)

SHARD_SECONDS = 1800  # A few seconds of work, and about 17 MB on disk.
NOISE_WINDOW_SECONDS = 10


def _group(cuts: Iterable[Cut]) -> Iterator[list[Cut]]:
    """Yield the cuts of one shard after another."""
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


def _split(part: str, cuts: Iterable[Cut], folder: Path, config: FeatureConfig) -> list[Shard]:
    return [
        Shard(part=part, number=number, cuts=members, folder=folder, config=config)
        for number, members in enumerate(_group(cuts))
    ]


def _pending(shards: Iterable[Shard]) -> list[Shard]:
    """Choose the shards to compute. Those of format 1 are kept, unless it misread their audio."""
    stale = [shard for shard in shards if not shard.stamp.is_current()]
    refuse_foreign((shard.archive for shard in stale), FOREIGN_DATA_FIX)
    released = [shard for shard in stale if shard.format_1_stamp.is_current()]
    with progress_bar("checking features", len(released), " shards", shown=bool(released)) as bar:
        for shard in released:
            if path := shard.adopt():
                logger.warning(
                    "%s is prepared again, since it was misread: the channels of %s cancel out.",
                    shard.archive,
                    path,
                )
            bar.update()
    return [shard for shard in stale if not shard.stamp.is_current()]


def _stored_cuts(shards: Sequence[Shard]) -> Iterator[Cut]:
    return (cut for shard in shards for cut in read_manifest(shard.manifest))


def _merge(shards: Sequence[Shard], path: Path, left_out: Collection[str] = ()) -> None:
    """Join the shards' manifests and checksums, and leave the files alone if they are current."""
    inputs = [*(file_state(shard.manifest) for shard in shards), *sorted(left_out)]
    stamp = Stamp(path.with_name(f".{path.name}.done"), inputs)
    if not stamp.is_current():
        write_manifest(path, (cut for cut in _stored_cuts(shards) if cut["id"] not in left_out))
        stamp.write([path])
    checksums: Counter[str] = Counter()
    for shard in shards:
        checksums.update(read_records(shard.checksums)[0])
    if read_records(audio_checksums_path(path)) != [dict(checksums)]:
        write_text(audio_checksums_path(path), json_line(dict(checksums)))


def _speech_cuts(folder: Path, corpus: str, part: str) -> Iterator[Cut]:
    recordings = {
        r["id"]: r for r in read_manifest(Manifests(folder, corpus, "recordings").path(part))
    }
    for segment in read_manifest(Manifests(folder, corpus, "supervisions").path(part)):
        within_cut = {**segment, "start": 0.0}
        yield cut_record(segment, recordings[segment["recording_id"]], [within_cut])


def _feature_folder(work: WorkDir, corpus: str, part: str) -> Path:
    return work.fbank / f"{corpus}_feats_{part}"


def extract_share(module: DataModule, work: WorkDir, task: int, tasks: int, num_jobs: int) -> None:
    """Compute one machine's share of the shards, which `extract_corpus` later joins.

    Shards are assigned round-robin to `tasks` jobs. This one is number `task`, counted from 1.
    """
    corpus, config = module.corpus, module.feature_config(work)
    groups = (
        (part, number, cuts)
        for part in Manifests(work.manifests, corpus, "recordings").parts()
        for number, cuts in enumerate(_group(_speech_cuts(work.manifests, corpus, part)))
        if not lies_in_shar(cuts[0])
    )
    shards = [
        Shard(
            part=part,
            number=number,
            cuts=cuts,
            folder=_feature_folder(work, corpus, part),
            config=config,
        )
        for part, number, cuts in islice(groups, task - 1, None, tasks)
    ]
    if pending := _pending(shards):
        Manifests(work.fbank, corpus).set_parts(None)
        extract_shards(pending, num_jobs)
    logger.info(
        "Task %d of %d made %d shards, and found %d done. When all tasks have ended, run "
        "prepare.sh without --features.",
        task,
        tasks,
        len(pending),
        len(shards) - len(pending),
    )


def extract_corpus(module: DataModule, work: WorkDir, options: StageOneOptions) -> None:
    """Write `fbank/CORPUS_cuts_PART.jsonl.gz` with its features, and print a summary."""
    corpus, config = module.corpus, module.feature_config(work)
    parts = Manifests(work.manifests, corpus, "recordings").parts()
    output = Manifests(work.fbank, corpus)
    refuse_foreign(map(output.path, parts), FOREIGN_DATA_FIX)
    cuts = {part: list(_speech_cuts(work.manifests, corpus, part)) for part in parts}
    shards = {
        part: _split(part, cuts[part], _feature_folder(work, corpus, part), config)
        for part in parts
        if not lies_in_shar(cuts[part][0])
    }
    if pending := _pending(shard for own in shards.values() for shard in own):
        output.set_parts(None)
        extract_shards(pending, options.num_jobs)
    elif shards:
        logger.info("The features in %s are up to date.", work.fbank)

    faults = []
    stored: dict[str, PartCuts] = {}
    for part in parts:
        late = [fault for shard in shards.get(part, ()) for fault in read_faults(shard.faults)]
        faults += read_faults(faults_file(work.manifests, corpus, part)) + late
        if part in shards:
            lost = {fault.id for fault in late}
            cuts[part] = [cut for cut in cuts[part] if cut["id"] not in lost]
            stored[part] = functools.partial(_stored_cuts, shards[part])
        else:
            cuts[part] = with_usable_features(part, cuts[part], config)
            stored[part] = cuts[part].copy
    listing = work.manifests / f"{corpus}_left_out.tsv"
    sizes = {part: len(cuts[part]) for part in parts}
    check_faults(faults, sizes, module, options.max_bad_share, listing)

    state = {
        part: [file_state(shard.manifest) for shard in shards[part]]
        if part in shards
        else digest(iter(cuts[part]), tar_states(cuts[part]))
        for part in parts
    }
    found = find_leaks(module, stored, work.fbank, state, options.num_jobs)
    leaks = spare_last_cuts(module, found, sizes)
    if leaks:
        faults = [*leaks, *faults]
        list_faults(faults, listing)
    seconds = {}
    for part in parts:
        left_out = {fault.id for fault in leaks if fault.part == part}
        if kept := [cut for cut in cuts[part] if cut["id"] not in left_out]:
            seconds[part] = [cut["duration"] for cut in kept]
            if part in shards:
                _merge(shards[part], output.path(part), left_out)
            else:
                write_shar_cuts(kept, output.path(part))
        else:
            remove_own(output.path(part))
    output.set_parts(list(seconds))
    if leaks == found:
        vouch_for(module, output)

    summary = _summary(seconds, Counter(fault.part for fault in faults))
    write_text(work.fbank / f"{corpus}_summary.txt", summary + "\n")
    logger.info("%s", summary)
    if faults:
        logger.warning(
            "%d utterances were left out:\n%s", len(faults), show_faults(faults, listing)
        )


def _summary(seconds: dict[str, list[float]], left_out: Counter[str]) -> str:
    lines = [f"{'part':<22}{'cuts':>8}{'hours':>9}  shortest   median  longest  left out"]
    for part, lengths in seconds.items():
        spread = "".join(f"{x:7.2f} s" for x in (min(lengths), np.median(lengths), max(lengths)))
        hours = sum(lengths) / 3600
        lines.append(f"{part:<22}{len(lengths):>8}{hours:>9.2f} {spread}{left_out[part]:>10}")
    return "\n".join(lines)


def extract_noise(musan_dir: Path, work: WorkDir, config: FeatureConfig, num_jobs: int) -> None:
    """Write `fbank/musan_cuts.jsonl.gz`: MUSAN, or any folder of recordings, in short windows."""
    if not musan_dir.is_dir():
        raise UserError(f"{musan_dir}: there is no such folder. Check --musan-dir.")
    refuse_foreign([work.fbank / MUSAN_MANIFEST], FOREIGN_DATA_FIX)
    cuts = []
    paths = list(filter(holds_audio, walk_files(musan_dir)))
    stems = Counter(path.stem for path in paths)
    for path in paths:
        name = path.stem if stems[path.stem] == 1 else str(path.relative_to(musan_dir))
        try:
            recording = recording_record(name, path, audio_info(path))
        except AudioError as error:
            logger.warning("%s: %s, so this noise is left out.", path, error.cause)
            continue
        for start in range(0, max(1, int(recording["duration"])), NOISE_WINDOW_SECONDS):
            duration = min(NOISE_WINDOW_SECONDS, recording["duration"] - start)
            channel = all_channels(len(recording["channel_ids"]))
            window = {"id": f"{name}-{start}", "start": start, "duration": duration}
            cuts.append(cut_record(window | {"channel": channel}, recording, []))
    if not cuts:
        raise UserError(f"{musan_dir} holds no readable audio. Check --musan-dir.")
    shards = _split("musan", cuts, work.fbank / "musan_feats", config)
    if pending := _pending(shards):
        remove_own(work.fbank / MUSAN_MANIFEST)
        extract_shards(pending, num_jobs)
    for fault in [fault for shard in shards for fault in read_faults(shard.faults)]:
        logger.warning("%s: %s, so this noise is left out.", fault.place, fault.cause)
    _merge(shards, work.fbank / MUSAN_MANIFEST)
    logger.info("Noise: %.2f hours from %s", sum(cut["duration"] for cut in cuts) / 3600, musan_dir)
