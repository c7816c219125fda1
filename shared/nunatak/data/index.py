"""Random access to the cuts of manifests, without holding them in memory.

Each manifest is unpacked once into `.index/` beside it: its lines in one file, and their offsets
and lengths in arrays. A forked worker then shares a few arrays, not a million Python objects.
"""

import copy
import hashlib
import json
import math
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.features import FRAMES_PER_SECOND, Features
from nunatak.data.cuts import (
    KALDI_FBANKS,
    Cut,
    audio_fingerprints,
    cut_frames,
    cut_text,
    features_fit,
    read_manifest_lines,
    written_text,
)
from nunatak.errors import UserError
from nunatak.files import atomic_write, cache_folder, digest, file_state, locked
from nunatak.text.tokenizer import WORD_START, Tokenizer

_CACHED_WORDS = 300_000
_LAYOUT = 1  # part of each cache's name, so that another layout builds its own


class TokenCounts(NamedTuple):
    """Token counts of the transcripts, as arrays with one entry per cut."""

    tokens: np.ndarray  # per cut
    repeats: np.ndarray  # repeated tokens, which CTC must separate with a blank
    unknown: np.ndarray

    @property
    def has_many_unknown(self) -> bool:
        """Over 1 % of all the tokens are unknown, which is too many to train on."""
        return bool(self.unknown.sum() > 0.01 * self.tokens.sum())


def index_folder(folder: Path) -> Path:
    """Where to cache what is derived from the manifests in `folder`."""
    if os.access(folder, os.W_OK):
        return folder / ".index"
    return cache_folder(digest(folder.resolve()))


class ManifestIndex:
    """One manifest's index, built if it is missing. Stages 1 and 2 do so ahead of training."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest
        self._stem = f"{manifest.name}.{digest(file_state(manifest), _LAYOUT)}"
        self._folder = index_folder(manifest.parent)
        self._lines = self._folder / f"{self._stem}.lines"
        self._texts = self._folder / f"{self._stem}.texts"
        arrays = self._cached("cuts", self._build, self._lines, self._texts)
        self.offsets, self.frames = arrays["offsets"], arrays["frames"]
        self.fingerprint = str(arrays["fingerprint"])

    def _cached(
        self, name: str, build: Callable[[], dict[str, Any]], *companions: Path
    ) -> dict[str, np.ndarray]:
        path = self._folder / f"{self._stem}.{name}.npz"
        with locked(self._folder / ".lock", wait_seconds=math.inf, busy=""):  # one rank builds
            if not all(file.is_file() for file in (path, *companions)):
                arrays = build()
                with atomic_write(path) as file:
                    np.savez(file, **arrays)
        with np.load(path) as stored:
            return dict(stored)

    def _build(self) -> dict[str, Any]:
        for stale in self._folder.glob(f"*{self.manifest.name}.*"):
            stale.unlink(missing_ok=True)
        offsets, frames = array("q", [0]), array("i")
        content = hashlib.sha256()  # of what training sees, so paths may differ between nodes
        with atomic_write(self._lines) as lines, atomic_write(self._texts) as texts:
            for line, cut in read_manifest_lines(self.manifest):
                offsets.append(offsets[-1] + lines.write(line.encode()))
                frames.append(cut_frames(cut))
                text = " ".join(cut_text(cut).split())
                texts.write(f"{text}\n".encode())
                content.update(f"{cut['id']} {frames[-1]} {text}\n".encode())
        if not frames:
            raise UserError(f"{self.manifest} holds no cuts. Run stage 1 again.")
        return {"offsets": offsets, "frames": frames, "fingerprint": content.hexdigest()}

    def cut(self, row: int) -> Cut:
        start, end = self.offsets[row : row + 2].tolist()
        descriptor = os.open(self._lines, os.O_RDONLY)
        try:
            return json.loads(os.pread(descriptor, end - start, start).decode())
        finally:
            os.close(descriptor)

    def texts(self) -> Iterator[str]:
        with self._texts.open("rb") as file:
            yield from (line[:-1].decode() for line in file)

    def token_counts(self, tokenizer: Tokenizer) -> np.ndarray:
        def build() -> dict[str, Any]:
            blocks, texts = [], self.texts()
            if tokenizer.is_written:
                texts = (written_text(cut) for _, cut in read_manifest_lines(self.manifest))
            count = _counter(tokenizer, list(islice(self.texts(), 200)))
            while block := list(islice(texts, 10_000)):
                blocks.append(count(block))
            return {"counts": np.concatenate(blocks, axis=1)}

        return self._cached(f"tokens-{digest(tokenizer.state())}", build)["counts"]


class _WordCounter(dict[str, int]):
    """Counts tokens per word, encoding each word once. Maps a word to its column of `_table`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table = np.zeros((5, 0), np.int32)  # the three counts, the first token and the last

    def __missing__(self, word: str) -> int:
        return self.setdefault(word, len(self))

    def count(self, texts: list[str]) -> np.ndarray:
        if len(self) > _CACHED_WORDS:
            self.clear()
            self._table = self._table[:, :0]
        rows = np.fromiter(map(self.__getitem__, " ".join(texts).split()), np.int32)
        if new := self._tokenizer.encode_many(list(islice(self, self._table.shape[1], None))):
            ends = np.array([(ids[0], ids[-1]) if ids else (-1, -2) for ids in new], np.int32)
            counts = _count_tokens(new, self._tokenizer.unk_id)
            self._table = np.hstack([self._table, np.vstack([counts, ends.T])])
        tokens, repeats, unknown, first, last = self._table[:, rows]
        owner = np.repeat(range(len(texts)), [text.count(" ") + bool(text) for text in texts])
        repeats[1:] += (first[1:] == last[:-1]) & (owner[1:] == owner[:-1])
        sums = [np.bincount(owner, counts, len(texts)) for counts in (tokens, repeats, unknown)]
        return np.stack(sums).astype(np.int32)


def _counter(tokenizer: Tokenizer, sample: list[str]) -> Callable[[list[str]], np.ndarray]:
    """Word by word where no token spans two words, which is several times as fast."""

    def whole(texts: list[str]) -> np.ndarray:
        return _count_tokens(tokenizer.encode_many(texts), tokenizer.unk_id)

    by_word = _WordCounter(tokenizer).count
    has_words = sum(" " in text for text in sample) > len(sample) / 2
    spans_words = any(WORD_START in symbol[1:] for symbol in tokenizer.symbols)
    is_safe = has_words and WORD_START in tokenizer.symbols and not spans_words
    return by_word if is_safe and np.array_equal(by_word(sample), whole(sample)) else whole


def _count_tokens(encoded: Sequence[Sequence[int]], unk_id: int) -> np.ndarray:
    """(3, cuts), in the order of TokenCounts."""
    lengths = np.array([len(ids) for ids in encoded])
    flat = np.fromiter(chain.from_iterable(encoded), np.int32, lengths.sum())
    owner = np.repeat(np.arange(len(encoded)), lengths)
    repeated = owner[1:][(flat[1:] == flat[:-1]) & (owner[1:] == owner[:-1])]
    unknown = owner[flat == unk_id]
    counts = [np.bincount(rows, minlength=len(encoded)) for rows in (repeated, unknown)]
    return np.stack([lengths, *counts]).astype(np.int32)


class CutIndex:
    """The cuts of one or more manifests, numbered in a row. `index[row]` is a cut's record.

    The manifests may lie in different folders, and each cut's files are found from its own.
    """

    def __init__(self, manifests: Sequence[Path]) -> None:
        self.manifests = list(manifests)
        self._parts = [ManifestIndex(path) for path in manifests]
        self._starts = [0, *accumulate(len(part.frames) for part in self._parts)]
        self._rows = np.arange(self._starts[-1])  # each row's position in the manifests
        self.frames = np.concatenate([part.frames for part in self._parts])
        self.fingerprint = digest([part.fingerprint for part in self._parts])
        self.audio_fingerprints = audio_fingerprints(manifests)
        self.written: Mapping[tuple[Path, str], str] = {}  # replaces labels, by folder and cut id

    def __len__(self) -> int:
        return len(self.frames)

    def __str__(self) -> str:
        """The manifests' folders, for messages."""
        return " and ".join(dict.fromkeys(str(path.parent) for path in self.manifests))

    def _locate(self, row: int) -> tuple[ManifestIndex, int]:
        place = int(self._rows[row])
        number = bisect_right(self._starts, place) - 1
        return self._parts[number], place - self._starts[number]

    def __getitem__(self, row: int) -> Cut:
        part, place = self._locate(row)
        return part.cut(place)

    def written_text(self, row: int, cut: Cut) -> str:
        """The label of `self[row]`, for a model that writes case and punctuation."""
        return self.written.get((self.folder_of(row), cut["id"])) or written_text(cut)

    def folder_of(self, row: int) -> Path:
        """The folder of the manifest that holds this cut, from which its files are found."""
        return self._locate(row)[0].manifest.parent

    def select(self, rows: np.ndarray) -> "CutIndex":
        """An index of these rows alone. A row may be named more than once."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        chosen = copy.copy(self)
        chosen._rows, chosen.frames = self._rows[rows], self.frames[rows]
        chosen.fingerprint = digest(self.fingerprint, hashlib.sha256(chosen._rows).hexdigest())
        return chosen

    def rows_of(self, marks: Mapping[Path, Mapping[int, str]]) -> dict[int, str]:
        """Map marks on the lines of each manifest, counted from 0, to the rows of this index."""
        places = {
            start + line: mark
            for path, start in zip(self.manifests, self._starts, strict=False)
            for line, mark in marks[path].items()
        }
        rows = np.flatnonzero(np.isin(self._rows, list(places))).tolist()
        return {row: places[int(self._rows[row])] for row in rows}

    def filter(self, keep: Callable[[Cut], bool]) -> "CutIndex":
        """An index of the cuts for which `keep` is true. It reads every cut's record."""
        return self.select(np.flatnonzero([keep(self[row]) for row in range(len(self))]))

    @classmethod
    def join(cls, indexes: Sequence["CutIndex"]) -> "CutIndex":
        """An index with the rows of the first index, then those of the second, and so on."""
        whole = cls([path for index in indexes for path in index.manifests])
        whole.written = {key: text for index in indexes for key, text in index.written.items()}
        offsets = accumulate((index._starts[-1] for index in indexes), initial=0)
        pairs = zip(indexes, offsets, strict=False)
        return whole.select(np.concatenate([index._rows + offset for index, offset in pairs]))

    def texts(self) -> Iterator[str]:
        """The transcript of each chosen cut, once, in the manifests' order."""
        texts = chain.from_iterable(part.texts() for part in self._parts)
        return compress(texts, np.bincount(self._rows))

    def token_counts(self, tokenizer: Tokenizer) -> TokenCounts:
        if self.written and tokenizer.is_written:
            texts = [self.written_text(row, self[row]) for row in range(len(self))]
            return TokenCounts(*_count_tokens(tokenizer.encode_many(texts), tokenizer.unk_id))
        counts = np.hstack([part.token_counts(tokenizer) for part in self._parts])
        return TokenCounts(*counts[:, self._rows])

    def stores_other_than(self, wanted: Features) -> bool:
        """True if any manifest lacks stored features that a model with `wanted` can use."""
        return not all(features_fit(part.cut(0).get("features"), wanted) for part in self._parts)

    def feature_config(self) -> FeatureConfig | None:
        """The settings of the stored features, or None if they are not Kaldi's filterbanks."""
        stored = self[0].get("features", {})
        if stored.get("type") not in KALDI_FBANKS:
            return None
        if abs(stored["frame_shift"] * FRAMES_PER_SECOND - 1) > 1e-6:
            raise UserError(f"{self}: the features need a 10 ms shift. Run stage 1 again.")
        return FeatureConfig(stored["sampling_rate"], stored["num_features"])
