"""Chooses which files of a corpus folder to read, and refuses to drop a table silently."""

import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from nunatak.audio.io import holds_audio
from nunatak.data.corpus import Utterance, walk_files
from nunatak.errors import UserError, first_few
from nunatak.files import read_lines
from nunatak.files.disk_dict import DiskDict
from nunatak.files.disk_list import DiskList
from nunatak.files.signatures import MEMORY_NAME
from nunatak.prepare.importers.audio_paths import AudioFinder, CorpusFiles
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.detect import detect_format, read_listing
from nunatak.prepare.importers.formats.columns import roles_named
from nunatak.prepare.importers.formats.csv_table import HEADER_LINES, find_header
from nunatak.prepare.importers.formats.lhotse import recordings_beside
from nunatak.prepare.importers.formats.pseudo_labels import holds_transcripts, read_pseudo_labels
from nunatak.prepare.importers.formats.shar import SHAR_FILE, find_shards, read_shard
from nunatak.prepare.importers.formats.sidecars import read_sidecars
from nunatak.prepare.importers.splits import role_of, role_of_folder

logger = logging.getLogger(__name__)

_TABLE = re.compile(r"\.(csv|tsv|tab|psv|jsonl?|ndjson|list|manifest)(\.gz)?$", re.IGNORECASE)
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".parquet")  # These cannot be read, but must be noticed.
_WORK_FILES = re.compile(r"data/(manifests/|fbank/|lm/|lang|train\.|suspects)|exp(\.old-\d+)?/")
# Beside its splits, Common Voice lists all its clips again, and those that are not validated.
_COMMON_VOICE_EXTRAS = re.compile(
    r"(validated|invalidated|other|reported|clip_durations|(un)?validated_sentences)\.tsv"
    r"|cv-(invalid|other-(train|dev|test))\.csv"
)
_SPLIT_DEPTH = 3  # maximum folder depth of the splits' tables, if there are any that shallow
_MAX_TEXT_TABLES = 20  # More .txt files than this in one folder are transcripts, and not tables.
_NAMES_SHOWN = 8
_MAX_PARTS = 20  # With more tables per split than this, they merge into one part.


def read_corpus(corpus: Path, options: CorpusOptions) -> Sequence[Utterance]:
    """Read all that a file or a folder states. Ids and parts are "" where it states none."""
    if corpus.is_file() and options.skip_tables:
        logger.warning("--skip-tables has no effect, since %s is one file.", corpus)
    files = [corpus] if corpus.is_file() else _corpus_files(corpus, options)
    if shards := find_shards(files):
        return _read_shar_folders(corpus, shards, files, options)
    listings = files if corpus.is_file() else [path for path in files if _TABLE.search(path.name)]
    transcripts = list(filter(holds_transcripts, listings))
    found = read_pseudo_labels(transcripts, options) if transcripts else []
    if not transcripts and options.min_confidence != CorpusOptions.min_confidence:
        logger.warning("--min-confidence has no effect, since %s has no pseudo-labels.", corpus)
    if corpus.is_file():
        below = CorpusFiles(corpus.parent)
        return found or _parts_by_folder(read_listing(corpus, options, below), below)
    files = _without(files, {*transcripts})
    below = CorpusFiles(corpus, files)
    tables = _tables(files, options, below)
    # A list with no header beside transcripts may well hold something else, such as speakers.
    labelled = [] if {*tables.values()} - {"", "headerless"} else read_sidecars(corpus, files)
    if found:  # Pseudo-labelled audio needs no sidecar transcript.
        labelled = DiskList(u for u in labelled if u.text is not None)
    is_read = labelled or (found and not any(tables.values()))
    parts = {} if is_read else _choose_tables(corpus, tables)
    rows = _rows_of_tables(corpus, parts, options, below)
    everything = DiskList(chain(found, labelled, _parts_by_folder(DiskList(rows), below)))
    unread = [path for path in tables if path not in parts]
    _check_unread(corpus, unread, everything, options, below)
    if not transcripts:  # Pseudo-labelling drops many recordings on purpose.
        _warn_of_unlisted_audio(corpus, _without(files, tables), everything)
    return everything


def _without(files: Sequence[Path], unwanted: Collection[Path]) -> Sequence[Path]:
    return DiskList(path for path in files if path not in unwanted) if unwanted else files


def _disk_set(keys: Iterable[object]) -> DiskDict[None]:
    found = DiskDict[None]()
    found.update((str(key), None) for key in keys)
    return found


def _parts_by_folder(utterances: Sequence[Utterance], files: CorpusFiles) -> Sequence[Utterance]:
    """One table may list audio that lies in train/ and test/, as with Hugging Face and AISHELL."""
    if any(utterance.part for utterance in utterances):
        return utterances
    roles = DiskList(files.role_of(u.audio) for u in utterances)
    in_files = {role for role, u in zip(roles, utterances, strict=True) if os.path.isfile(u.audio)}
    if "train" not in in_files or len(in_files - {""}) < 2:
        return utterances
    return DiskList(u._replace(part=role) for role, u in zip(roles, utterances, strict=True))


def _rows_of_tables(
    corpus: Path, parts: Mapping[Path, str], options: CorpusOptions, files: CorpusFiles
) -> Iterator[Utterance]:
    """Tables without a split in their names make one corpus only if each has audio of its own."""
    owners, may_overlap = DiskDict[Path](), sum(not part for part in parts.values()) > 1
    for path, part in parts.items():
        for u in read_listing(path, options, files):
            is_checked = may_overlap and not (part or u.fault)
            if is_checked and (owner := owners.setdefault(str(u.audio), path)) != path:
                raise _several_lists(corpus, [owner, path])
            yield u._replace(part=u.part or part)


def _several_lists(corpus: Path, paths: Sequence[Path]) -> UserError:
    return UserError(
        f"{corpus} holds several lists ({_names(corpus, paths)}), and none is named train, dev or "
        "test. Give one of them as --corpus-dir."
    )


def _read_shar_folders(
    corpus: Path, shards: Sequence[Path], files: Sequence[Path], options: CorpusOptions
) -> Sequence[Utterance]:
    """A folder's name may give its split. Any table outside these folders is refused."""
    firsts = {shard.parent: shard for shard in shards}
    parts = {} if corpus.is_file() else _part_names(corpus, list(firsts.values()))
    found = DiskList(
        utterance._replace(part=utterance.part or parts.get(firsts[shard.parent], ""))
        for shard in shards
        for utterance in read_shard(shard)
    )
    others = [p for p in files if not (p.parent in firsts and SHAR_FILE.fullmatch(p.name))]
    if tables := [
        path for path, form in _tables(others, options, CorpusFiles(corpus, files)).items() if form
    ]:
        raise UserError(
            f"{corpus} holds Shar files, and also {_names(corpus, tables)}. Give only the Shar "
            "folders, or add --skip-tables. Prepare the rest apart, and train with --mix."
        )
    return found


def _names(corpus: Path, paths: Sequence[Path]) -> str:
    return first_few(DiskList(path.relative_to(corpus) for path in paths), _NAMES_SHOWN)


def _corpus_files(corpus: Path, options: CorpusOptions) -> Sequence[Path]:
    """List the folder's files, less those that are not meant to be read."""
    files = DiskList(walk_files(corpus))
    # People keep their work folder inside their corpus, and its manifests are not theirs.
    memories = (f"data/{MEMORY_NAME}", "data/prepare.conf")
    for work in [path.parents[1] for path in files if any(map(path.match, memories))]:
        prefix = os.path.join(work, "")
        if work.is_relative_to(corpus):
            files = DiskList(p for p in files if not _WORK_FILES.match(str(p).removeprefix(prefix)))
    for pattern in filter(None, map(str.strip, (options.skip_tables or "").split(","))):
        files = DiskList(path for path in files if not path.match(pattern))
    extras = [path for path in files if _COMMON_VOICE_EXTRAS.fullmatch(path.name)]
    splits = [p for p in files if p.name in ("train.tsv", "cv-valid-train.csv")] if extras else []
    homes = {path.parent for path in splits if "up_votes" in "".join(_head(path)[:1])}
    if extras := [path for path in extras if path.parent in homes]:
        logger.warning(
            "This is Common Voice, so its validated train, dev and test are read, and not "
            f"{_names(corpus, extras)}. To use one of those, give it as --corpus-dir."
        )
    return _without(files, extras)


def _head(path: Path) -> list[str]:
    return [line for _, line in islice(read_lines(path, normalize=False), HEADER_LINES)]


def _tables(files: Sequence[Path], options: CorpusOptions, below: CorpusFiles) -> dict[Path, str]:
    """Return the format of each file that lists utterances, and "" for each doubtful one."""
    kaldi = [path for path in files if path.name == "wav.scp"]
    tables = dict.fromkeys(kaldi or [path for path in files if path.name == "feats.scp"], "kaldi")
    texts: Sequence[Path] = DiskList(path for path in files if path.suffix.lower() == ".txt")
    if texts:  # A .txt file that is named after another file is that file's transcript.
        named = _disk_set(
            name
            for path in files
            if path.suffix.lower() != ".txt"
            for name in (path, path if _TABLE.search(path.name) else path.with_suffix(""))
        )
        texts = DiskList(path for path in texts if str(path.with_suffix("")) not in named)
    counts = Counter(path.parent for path in texts)
    texts = [path for path in texts if counts[path.parent] <= _MAX_TEXT_TABLES]
    for path in [*(path for path in files if _TABLE.search(path.name)), *texts]:
        tables[path] = ""
        with suppress(UserError):  # The error is raised again if the file is read.
            form, is_listing = detect_format(path, options, below)
            tables[path] = form if is_listing else ""
    # lhotse's recordings are read with their supervisions, and its cuts duplicate both.
    supervisions = [path for path, form in tables.items() if form == "supervisions"]
    recordings = set(map(recordings_beside, supervisions)) - set(supervisions)
    roles = {role_of(path.name) for path in supervisions}
    tables = {
        path: form
        for path, form in tables.items()
        if path not in recordings and not (form == "cuts" and role_of(path.name) in roles)
    }
    exported = {path.with_suffix("") for path in tables}
    binary = [path for path in files if path.suffix.lower() in _BINARY_TABLES]
    return tables | {path: "" for path in binary if path.with_suffix("") not in exported}


def _choose_tables(corpus: Path, tables: Mapping[Path, str]) -> dict[Path, str]:
    """Return the tables to read, each with the part that its name gives it, or else with ""."""
    if corpus / "wav.scp" in tables:
        return {corpus / "wav.scp": ""}
    kaldi_folders = {path.parent for path, form in tables.items() if form == "kaldi"}

    def is_candidate(path: Path) -> bool:
        if tables[path] == "kaldi":
            return kaldi_folders.isdisjoint(path.parent.parents)
        if path.suffix.lower() == ".txt":
            return bool(tables[path]) and not kaldi_folders
        is_readable = tables[path] != "recordings" and path.suffix.lower() not in _BINARY_TABLES
        return is_readable and path.parent not in kaldi_folders

    paths = list(filter(is_candidate, tables))
    if {tables[path] for path in paths} - {"", "headerless"}:
        paths = [p for p in paths if tables[p] != "headerless" or role_of(p.name)]
    near = [path for path in paths if len(path.relative_to(corpus).parts) <= _SPLIT_DEPTH]
    paths = near if any(map(tables.get, near)) or not any(map(tables.get, paths)) else paths
    paths = paths or list(filter(is_candidate, tables))
    listings = [path for path in paths if tables[path]]
    doubtful = [path for path in paths if not tables[path]]
    if len(listings or doubtful) == 1 and not (listings and any(role_of(p.name) for p in doubtful)):
        return {(listings or doubtful)[0]: ""}
    if parts := _part_names(corpus, [*listings, *doubtful]):
        return parts
    # Corpora ship such a table for each speaker, book or gender.
    if listings and (
        {tables[path] for path in listings} == {"headerless"}
        or len({p.name for p in listings}) == 1
    ):
        return dict.fromkeys(listings, "")
    if paths:
        raise _several_lists(corpus, listings or doubtful)
    unread = f" ({_names(corpus, list(tables))} cannot be read as one)" if tables else ""
    raise UserError(
        f"{corpus} holds no CSV or TSV table, JSONL or lhotse manifest{unread}, no wav.scp, and no "
        "audio with a .txt or .lab beside it. See docs/your-own-data.md."
    )


def _part_names(corpus: Path, tables: Sequence[Path]) -> dict[Path, str]:
    """Name each table's part after its file or else its folder, if one of them says a split.

    Several tables of one split keep the words in which their names differ, as in `test-noisy`.
    """
    relative = {path: path.relative_to(corpus) for path in tables}
    roles = {path: role_of(path.name) or role_of_folder(relative[path]) for path in tables}
    roles = {path: role for path, role in roles.items() if role}
    counts, names = Counter(roles.values()), {}
    words = {path: re.findall(r"[^\W_]+", str(relative[path]).lower()) for path in roles}
    for path, role in roles.items():
        if counts[role] > _MAX_PARTS:  # There is a table for each chapter, as in LibriSpeech.
            name = next(piece for piece in relative[path].parts if role_of(piece) == role).lower()
            names[path] = name if name.startswith(f"{role}-") and "." not in name else role
            continue
        shared = set.intersection(*(set(words[p]) for p in roles if roles[p] == role))
        own = [word for word in words[path] if word not in shared and role_of(word) != role]
        names[path] = "-".join([role, *own]) if counts[role] > 1 else role
    return names


def _content(utterance: Utterance) -> str:
    """A key that is equal for duplicate rows, whatever their format."""
    audio = utterance.command or os.path.normpath(utterance.audio)
    text = " ".join((utterance.text or "").casefold().split())
    return repr((audio, float(utterance.start), text, utterance.fault))


def _names_recordings(path: Path, options: CorpusOptions) -> bool:
    """Whether a file has an audio column, or a cell near its top that names a recording."""
    lines = _head(path)
    header = find_header(list(enumerate(lines)), options)
    has_column = header and "audio" in roles_named(header.names, CorpusOptions())
    if has_column and path.suffix.lower() != ".txt":
        return True
    cells = [cell for line in lines for cell in re.split(r'\s*[\t,;|"]\s*', line) if cell]
    find = AudioFinder(path, cells)
    return any(os.path.isfile(audio) and holds_audio(audio) for audio in map(find, cells))


def _check_unread(
    corpus: Path,
    unread: Sequence[Path],
    found: Sequence[Utterance],
    options: CorpusOptions,
    below: CorpusFiles,
) -> None:
    """Refuse the folder if a table that was not read may hold an utterance that was not found."""
    contents = functools.cache(lambda: _disk_set(map(_content, found)))
    lost, without_audio = [], []
    for path in unread:
        # Text that cannot be read is more likely a README than a table.
        lists_utterances = path.suffix.lower() != ".txt"
        try:
            lists_utterances = detect_format(path, CorpusOptions(), below)[1] or _names_recordings(
                path, options
            )
            if not lists_utterances:
                without_audio.append(path)
            elif any(_content(u) not in contents() for u in read_listing(path, options, below)):
                lost.append(path)
        except UserError:
            if lists_utterances:
                lost.append(path)
    if lost:
        raise UserError(
            f"{corpus}: {_names(corpus, lost)} would not be used. To use a table, put train, dev "
            "or test into its name, or give it alone as --corpus-dir. To do without it, add "
            f"--skip-tables '{','.join(str(p.relative_to(corpus)) for p in lost[:_NAMES_SHOWN])}'."
        )
    if without_audio := [path for path in without_audio if path.suffix.lower() != ".txt"]:
        logger.warning("Not read, since they name no audio: %s.", _names(corpus, without_audio))


def _warn_of_unlisted_audio(
    corpus: Path, files: Sequence[Path], found: Sequence[Utterance]
) -> None:
    if any(utterance.command for utterance in found):
        return  # Which files a command reads is not known.
    listed = _disk_set(os.path.normpath(utterance.audio) for utterance in found)
    others = (path for path in files if str(path) not in listed and path.suffix.lower() != ".txt")
    if unlisted := DiskList(filter(holds_audio, others)):
        logger.warning(
            "Not used, since no table that was read lists them: %s.", _names(corpus, unlisted)
        )
