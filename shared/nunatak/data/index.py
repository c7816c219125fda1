"""Random access to the cuts of manifests, without holding them in memory.

Each manifest is unpacked once into `.index/` beside it: its lines in one file, and their offsets
and lengths in arrays. A forked worker then shares a few arrays, not a million Python objects.
"""

import functools
import hashlib
import json
import math
import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nunatak.data.cuts import Cut, cut_frames, cut_text, read_manifest_lines
from nunatak.data.features import FRAMES_PER_SECOND, FeatureConfig
from nunatak.data.tokenizer import UNKNOWN_ID, WORD_START, Tokenizer
from nunatak.errors import UserError
from nunatak.files import atomic_write, digest, file_state, locked

_CACHED_WORDS = 300_000
_LAYOUT = 1  # part of each cache's name, so that another layout builds its own


class TokenCounts(NamedTuple):
    tokens: np.ndarray  # per cut
    repeats: np.ndarray  # tokens equal to the one before, which CTC must part with a blank
    unknown: np.ndarray


def _cache_folder(manifest: Path) -> Path:
    if os.access(manifest.parent, os.W_OK):
        return manifest.parent / ".index"
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "nunatak" / digest(manifest.parent.resolve())


class _ManifestIndex:
    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest
        self._stem = f"{manifest.name}.{digest(file_state(manifest), _LAYOUT)}"
        self._folder = _cache_folder(manifest)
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
            blocks, texts, encode = [], self.texts(), _encoder(tokenizer, self.texts())
            while block := list(islice(texts, 20_000)):
                blocks.append(_count_tokens(encode(block)))
            return {"counts": np.concatenate(blocks, axis=1)}

        return self._cached(f"tokens-{digest(tokenizer.state())}", build)["counts"]


def _encoder(tokenizer: Tokenizer, texts: Iterator[str]) -> Callable[[list[str]], list[list[int]]]:
    """Words recur, so where no token spans two of them, each is encoded only once."""
    encode_word = functools.lru_cache(_CACHED_WORDS)(tokenizer.encode)

    def by_word(block: list[str]) -> list[list[int]]:
        return [[*chain.from_iterable(map(encode_word, text.split()))] for text in block]

    sample = list(islice(texts, 200))
    has_words = sum(" " in text for text in sample) > len(sample) / 2
    starts_words = WORD_START in tokenizer.symbols
    spans_words = any(WORD_START in symbol[1:] for symbol in tokenizer.symbols)
    is_safe = starts_words and not spans_words and by_word(sample) == tokenizer.encode_many(sample)
    return by_word if has_words and is_safe else tokenizer.encode_many


def _count_tokens(encoded: Sequence[Sequence[int]]) -> np.ndarray:
    """(3, cuts), in the order of TokenCounts."""
    lengths = np.array([len(ids) for ids in encoded])
    flat = np.fromiter(chain.from_iterable(encoded), np.int32, lengths.sum())
    owner = np.repeat(np.arange(len(encoded)), lengths)
    repeated = owner[1:][(flat[1:] == flat[:-1]) & (owner[1:] == owner[:-1])]
    unknown = owner[flat == UNKNOWN_ID]
    counts = [np.bincount(rows, minlength=len(encoded)) for rows in (repeated, unknown)]
    return np.stack([lengths, *counts]).astype(np.int32)


class CutIndex:
    """The cuts of several manifests, numbered in a row."""

    def __init__(self, manifests: Sequence[Path]) -> None:
        self.folder = manifests[0].parent
        self._parts = [_ManifestIndex(path) for path in manifests]
        self._starts = [0, *accumulate(len(part.frames) for part in self._parts)]
        self.frames = np.concatenate([part.frames for part in self._parts])
        self.fingerprint = digest([part.fingerprint for part in self._parts])

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, row: int) -> Cut:
        part = bisect_right(self._starts, row) - 1
        return self._parts[part].cut(row - self._starts[part])

    def texts(self) -> Iterator[str]:
        for part in self._parts:
            yield from part.texts()

    def token_counts(self, tokenizer: Tokenizer) -> TokenCounts:
        return TokenCounts(*np.hstack([part.token_counts(tokenizer) for part in self._parts]))

    def feature_config(self) -> FeatureConfig | None:
        """The settings of the stored features, or None if there are none."""
        stored = self[0].get("features")
        if stored is None:
            return None
        if abs(stored["frame_shift"] * FRAMES_PER_SECOND - 1) > 1e-6:
            raise UserError(f"{self.folder}: the features need a 10 ms shift. Run stage 1 again.")
        return FeatureConfig(stored["sampling_rate"], stored["num_features"])
