"""Telling the form of a corpus from its content, and reading each of its files."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from nunatak.data.corpus import Utterance, walk_files
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.prepare.importers.columns import roles_named
from nunatak.prepare.importers.config import CorpusOptions
from nunatak.prepare.importers.jsonl import json_objects, read_json_lines
from nunatak.prepare.importers.kaldi import read_kaldi
from nunatak.prepare.importers.lhotse_manifests import manifest_kind, read_lhotse
from nunatak.prepare.importers.paths import faulty
from nunatak.prepare.importers.sidecars import read_sidecars
from nunatak.prepare.importers.splits import role_of, role_of_folder
from nunatak.prepare.importers.table import HEADER_LINES, find_header, read_table

logger = logging.getLogger(__name__)

MAX_UTTERANCES = 2_000_000  # in a file; each takes about 2 kB of memory
_KALDI_FILES = ("wav.scp", "text", "segments", "utt2spk", "feats.scp")
_LISTING = re.compile(r"\.(csv|tsv|psv|jsonl?|ndjson|list|manifest)(\.gz)?$", re.IGNORECASE)
_LISTING_DEPTH = 3
_MOST_TEXT_FILES = 20  # more than this, and they are transcripts, not tables


def _form(path: Path, options: CorpusOptions) -> tuple[str, bool]:
    """The form that a file has if it lists utterances, and whether it seems to."""
    if path.name in _KALDI_FILES:
        return "kaldi", True
    lines = list(islice(read_lines(path, normalize=False), HEADER_LINES))
    if not any(re.match(r'\s*(\[\s*)?(\{\s*("|$)|$)', line) for _, line in lines[:3]):
        header = find_header(lines, options)
        return "table", bool(header and {"audio", "text"} <= roles_named(header.names, options))
    record = next((r for _, r in islice(json_objects(path), HEADER_LINES) if r), {})
    if {"audio", "text"} <= roles_named(list(record), options):
        return "json", True
    kind = manifest_kind(record)
    return kind or "json", kind is not None


def _read(path: Path, form: str, options: CorpusOptions) -> list[Utterance]:
    if next(islice(read_lines(path, normalize=False), MAX_UTTERANCES, None), None):
        raise UserError(
            f"{path} has more than {MAX_UTTERANCES:,} lines. Split it into files such as "
            "train-1.csv and train-2.csv, and give their folder."
        )
    if form == "kaldi":
        found = read_kaldi(path.parent, options)
    elif form in ("table", "json"):
        found = (read_table if form == "table" else read_json_lines)(path, options)
    elif form == "recordings":
        raise UserError(f"{path} holds only recordings. Give the folder with their supervisions.")
    else:
        found = read_lhotse(path, form, options)
    if not found:
        raise UserError(f"{path} lists no utterances. Add some, or remove the file.")
    return [_with_role(utterance) for utterance in found]


def _with_role(utterance: Utterance) -> Utterance:
    if not utterance.part or role_of(utterance.part):
        return utterance._replace(part=role_of(utterance.part))
    cause = f"the split {utterance.part!r} is none of train, dev and test"
    return faulty(utterance.source, cause, utterance.id)


def _listings(
    folder: Path, files: Sequence[Path], options: CorpusOptions
) -> tuple[dict[Path, str], list[Path]]:
    """The files that list utterances with their forms, and those that only look as if they did."""
    depth = len(folder.parts)
    near = [path for path in files if len(path.parts) - depth <= _LISTING_DEPTH]
    texts = [path for path in near if path.suffix.lower() == ".txt"]
    found = {p: "kaldi" for p in near if p.name == "wav.scp"}
    found = found or {p: "kaldi" for p in near if p.name == "feats.scp"}
    kaldi_folders, doubtful = {path.parent for path in found}, []
    named = [p for p in near if _LISTING.search(p.name) and p.parent not in kaldi_folders]
    for path in named + texts * (len(texts) <= _MOST_TEXT_FILES and not found):
        try:
            form, is_listing = _form(path, options)
        except UserError:
            form, is_listing = "", False
        if is_listing and form != "recordings":
            found[path] = form
        elif not is_listing and path in named:
            doubtful.append(path)
    if "supervisions" in found.values():  # cuts beside them say the same again
        found = {path: form for path, form in found.items() if form != "cuts"}
    return found, doubtful


def _part_names(folder: Path, listings: Sequence[Path]) -> dict[Path, str]:
    """By what a listing's name or folder says. Several of one role keep the rest of their names."""
    relative = {path: path.relative_to(folder) for path in listings}
    roles = {path: role for path in listings if (role := role_of_folder(relative[path]))}
    counts, names = Counter(roles.values()), {}
    words = {path: re.findall(r"[^\W_]+", str(relative[path]).lower()) for path in roles}
    for path, role in roles.items():
        shared = set.intersection(*(set(words[p]) for p in roles if roles[p] == role))
        own = [word for word in words[path] if word not in shared and role_of(word) != role]
        names[path] = "-".join([role, *own]) if counts[role] > 1 else role
    return names


def read_forms(corpus: Path, options: CorpusOptions) -> list[Utterance]:
    """All that a file or a folder states. Ids and parts are "" where it states none."""
    if corpus.is_file():
        return _read(corpus, _form(corpus, options)[0], options)
    if (corpus / "wav.scp").is_file():
        return _read(corpus / "wav.scp", "kaldi", options)
    files = list(walk_files(corpus))
    listings, doubtful = _listings(corpus, files, options)
    if not listings and (found := read_sidecars(corpus, files)):
        return found
    if len(listings or doubtful) == 1 and not (listings and any(role_of(p.name) for p in doubtful)):
        return read_forms(next(iter(listings or doubtful)), options)
    parts = _part_names(corpus, [*listings, *doubtful])
    if not parts:
        names = ", ".join(str(p.relative_to(corpus)) for p in [*(listings or doubtful)][:8])
        raise UserError(
            f"{corpus} holds several lists ({names}), and none is named train, dev or test. Give "
            "one of them as --corpus-dir."
            if names
            else f"{corpus} holds no table, JSONL or lhotse manifest, no wav.scp, and no audio "
            "with a .txt or .lab beside it. See docs/your-own-data.md."
        )
    if others := [path.name for path in listings if path not in parts]:
        logger.warning("Not read, as their names say no split: %s.", ", ".join(others))
    return [
        utterance._replace(part=utterance.part or part)
        for path, part in parts.items()
        for utterance in _read(path, listings.get(path) or _form(path, options)[0], options)
    ]
