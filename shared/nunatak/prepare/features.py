"""Feature extraction for stage 1, in shards that survive an interruption."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.io import AudioError, audio_info, holds_audio
from nunatak.data.corpus import DataModule, walk_files
from nunatak.data.cuts import Cut, audio_checksums_path, read_manifest
from nunatak.data.index import ManifestIndex
from nunatak.data.shar import tar_states
from nunatak.data.workdir import FOREIGN_DATA_FIX, MUSAN_MANIFEST, Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp, digest, file_state, json_line, read_records, write_text
from nunatak.files.disk_dict import DiskDict
from nunatak.files.ownership import refuse_foreign, remove_own
from nunatak.logs import progress_bar
from nunatak.prepare.faults import check_faults, faults_file, list_faults, read_faults, show_faults
from nunatak.prepare.leaks import PartCuts, find_leaks, spare_last_cuts, vouch_for
from nunatak.prepare.manifests import StageOneOptions
from nunatak.prepare.records import all_channels, cut_record, recording_record, write_manifest
from nunatak.prepare.shar_cuts import lies_in_shar, with_usable_features, write_shar_cuts
from nunatak.prepare.shards import Shard, ShardFiles, extract_shards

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


def _split(part: str, cuts: Iterable[Cut], folder: Path, config: FeatureConfig) -> Iterator[Shard]:
    for number, members in enumerate(_group(cuts)):
        yield Shard(part=part, number=number, cuts=members, folder=folder, config=config)


class _Backlog:
    """The shards that are still to compute. They wait on disk."""

    def __init__(self) -> None:
        self.shards, self._cuts, self._count = DiskDict[Shard](), 0, itertools.count()

    def check(self, shards: Iterable[Shard]) -> list[ShardFiles]:
        """Take the stale ones. Those of format 1 are kept, unless it misread their audio."""
        files = []
        with progress_bar("checking features", None, " shards", delay=5) as bar:
            for shard in shards:
                files.append(ShardFiles(shard.folder, shard.number))
                if not shard.stamp.is_current():
                    self._take(shard)
                bar.update()
        return files

    def _take(self, shard: Shard) -> None:
        refuse_foreign([shard.archive], FOREIGN_DATA_FIX)
        if shard.format_1_stamp.is_current() and (path := shard.adopt()):
            logger.warning(
                "%s is prepared again, since it was misread: the channels of %s cancel out.",
                shard.archive,
                path,
            )
        if not shard.stamp.is_current():
            self.shards[f"{next(self._count):012}"] = shard
            self._cuts += len(shard.cuts)

    def extract(self, num_jobs: int) -> None:
        extract_shards(self.shards, self._cuts, num_jobs)


def _stored_cuts(shards: Sequence[ShardFiles]) -> Iterator[Cut]:
    return (cut for shard in shards for cut in read_manifest(shard.manifest))


def _merge(shards: Sequence[ShardFiles], path: Path, left_out: Collection[str] = ()) -> None:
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
    recordings, recording = DiskDict[Cut](), {"id": None}
    listed = read_manifest(Manifests(folder, corpus, "recordings").path(part))
    for segment in _segments(folder, corpus, part):
        if (name := segment["recording_id"]) != recording["id"]:
            # Recordings are listed where they are first used, so this reads ahead by one at most.
            while (found := recordings.get(name)) is None:
                if (record := next(listed, None)) is None:
                    raise UserError(f"{folder} lacks the recording {name}. Run stage 1 again.")
                recordings[record["id"]] = record
            recording = found
        yield cut_record(segment, recording, [{**segment, "start": 0.0}])


def _segments(folder: Path, corpus: str, part: str) -> Iterator[Cut]:
    return read_manifest(Manifests(folder, corpus, "supervisions").path(part))


def _durations(segments: Iterable[Cut], left_out: Collection[str]) -> Counter[float]:
    """How many cuts have each duration, to the millisecond."""
    return Counter(round(each["duration"], 3) for each in segments if each["id"] not in left_out)


def _without(cuts: PartCuts, left_out: Collection[str]) -> Iterator[Cut]:
    return (cut for cut in cuts() if cut["id"] not in left_out)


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
    shards = (
        Shard(
            part=part,
            number=number,
            cuts=cuts,
            folder=_feature_folder(work, corpus, part),
            config=config,
        )
        for part, number, cuts in itertools.islice(groups, task - 1, None, tasks)
    )
    backlog = _Backlog()
    total = len(backlog.check(shards))
    if backlog.shards:
        Manifests(work.fbank, corpus).set_parts(None)
        backlog.extract(num_jobs)
    logger.info(
        "Task %d of %d made %d shards, and found %d done. When all tasks have ended, run "
        "prepare.sh without --features.",
        task,
        tasks,
        len(backlog.shards),
        total - len(backlog.shards),
    )


def extract_corpus(module: DataModule, work: WorkDir, options: StageOneOptions) -> None:
    """Write `fbank/CORPUS_cuts_PART.jsonl.gz` with its features, and print a summary."""
    corpus, config = module.corpus, module.feature_config(work)
    parts = Manifests(work.manifests, corpus, "recordings").parts()
    output = Manifests(work.fbank, corpus)
    refuse_foreign(map(output.path, parts), FOREIGN_DATA_FIX)
    cuts = {part: functools.partial(_speech_cuts, work.manifests, corpus, part) for part in parts}
    backlog = _Backlog()
    shards = {
        part: backlog.check(_split(part, cuts[part](), _feature_folder(work, corpus, part), config))
        for part in parts
        if not lies_in_shar(next(cuts[part]()))
    }
    if backlog.shards:
        output.set_parts(None)
        backlog.extract(options.num_jobs)
    elif shards:
        logger.info("The features in %s are up to date.", work.fbank)
    del backlog

    faults, lost, seconds = [], {}, {}
    stored: dict[str, PartCuts] = {}
    for part in parts:
        late = [fault for shard in shards.get(part, ()) for fault in read_faults(shard.faults)]
        faults += read_faults(faults_file(work.manifests, corpus, part)) + late
        lost[part] = {fault.id for fault in late}
        seconds[part] = _durations(_segments(work.manifests, corpus, part), lost[part])
        if part in shards:
            stored[part] = functools.partial(_stored_cuts, shards[part])
        else:
            stored[part] = with_usable_features(part, cuts[part], config)
    listing = work.manifests / f"{corpus}_left_out.tsv"
    sizes = {part: seconds[part].total() for part in parts}
    check_faults(faults, sizes, module, options.max_bad_share, listing)

    state = {
        part: [file_state(shard.manifest) for shard in shards[part]]
        if part in shards
        else digest(iter(stored[part]()), tar_states(stored[part]()))
        for part in parts
    }
    found = find_leaks(module, stored, work.fbank, state, options.num_jobs)
    leaks = spare_last_cuts(module, found, sizes)
    if leaks:
        faults = [*leaks, *faults]
        list_faults(faults, listing)
    for part in parts:
        if left_out := {fault.id for fault in leaks if fault.part == part}:
            segments = _segments(work.manifests, corpus, part)
            seconds[part] = _durations(segments, lost[part] | left_out)
        if not seconds[part]:
            del seconds[part]
            remove_own(output.path(part))
            continue
        if part in shards:
            _merge(shards[part], output.path(part), left_out)
        else:
            write_shar_cuts(functools.partial(_without, stored[part], left_out), output.path(part))
        ManifestIndex(output.path(part))  # Built here, it keeps no GPU waiting.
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


def _summary(seconds: dict[str, Counter[float]], left_out: Counter[str]) -> str:
    lines = [f"{'part':<22}{'cuts':>8}{'hours':>9}  shortest   median  longest  left out"]
    for part, found in seconds.items():
        lengths, counts = np.array(sorted(found.items())).T
        cuts, hours = found.total(), lengths @ counts / 3600
        median = lengths[counts.cumsum().searchsorted([(cuts + 1) // 2, cuts // 2 + 1])].mean()
        spread = "".join(f"{x:7.2f} s" for x in (lengths[0], median, lengths[-1]))
        lines.append(f"{part:<22}{cuts:>8}{hours:>9.2f} {spread}{left_out[part]:>10}")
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
    backlog = _Backlog()
    shards = backlog.check(_split("musan", cuts, work.fbank / "musan_feats", config))
    if backlog.shards:
        remove_own(work.fbank / MUSAN_MANIFEST)
        backlog.extract(num_jobs)
    for fault in [fault for shard in shards for fault in read_faults(shard.faults)]:
        logger.warning("%s: %s, so this noise is left out.", fault.place, fault.cause)
    _merge(shards, work.fbank / MUSAN_MANIFEST)
    ManifestIndex(work.fbank / MUSAN_MANIFEST)
    logger.info("Noise: %.2f hours from %s", sum(cut["duration"] for cut in cuts) / 3600, musan_dir)
