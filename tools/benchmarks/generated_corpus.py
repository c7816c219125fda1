"""Synthetic work folders of any size: noise, with the utterance durations of a real corpus.

The cuts differ in id and text, and share a few hundred recordings and their stored features.
"""

import gzip
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import soundfile
from lhotse import LilcomChunkyWriter

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.audio.io import AudioInfo
from nunatak.data.index import ManifestIndex
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.prepare.records import recording_record
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

Corpus = Literal["aishell", "librispeech"]

_CHINESE_TOKENS, _BPE_PIECES, _ENGLISH_WORDS = 4300, 500, 90_000
_UNITS_PER_SECOND = {
    "aishell": 3.2,
    "librispeech": 2.7,
}  # vocabulary sizes, in characters and in words
_BLOCK = 10_000  # cuts sampled per call


def _durations(corpus: Corpus, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw seconds: around 4.5 for AISHELL, and near 14 with some short ones for LibriSpeech."""
    if corpus == "aishell":
        return rng.lognormal(np.log(4.3), 0.3, count).clip(1.2, 14.5).round(2)
    long, short = rng.normal(14.5, 1.3, count), rng.uniform(1.5, 13, count)
    return np.where(rng.random(count) < 0.68, long, short).round(2)


def _units(corpus: Corpus, rng: np.random.Generator) -> list[str]:
    """Return characters or words, the commonest first."""
    if corpus == "aishell":
        return [chr(0x4E00 + n) for n in range(_CHINESE_TOKENS - len(SPECIAL_SYMBOLS))]
    shares = 1 / np.arange(1, 27) ** 1.2
    letters = rng.choice(list(string.ascii_uppercase), (_ENGLISH_WORDS, 9), p=shares / shares.sum())
    sizes = np.log(np.arange(_ENGLISH_WORDS) + 1) * 0.55 + 2
    return ["".join(row[: int(size)]) for row, size in zip(letters.tolist(), sizes, strict=True)]


def _write_recordings(work: WorkDir, durations: np.ndarray, rng: np.random.Generator) -> list[str]:
    """Write the recordings, and return a manifest line for each, with @id and @text to fill in."""
    config, folder, lines = FeatureConfig(), work.fbank / "generated", []
    folder.mkdir(parents=True, exist_ok=True)
    with LilcomChunkyWriter(folder / "feats.lca") as writer:
        for number, duration in enumerate(durations.tolist()):
            samples = rng.normal(0, 0.05, round(duration * config.sample_rate)).astype(np.float32)
            path = folder / f"{number}.wav"
            soundfile.write(path, samples, config.sample_rate)
            matrix = config.extract(samples)
            span: dict[str, Any] = {"start": 0.0, "duration": duration}
            features = {"type": "kaldi-fbank", "num_frames": len(matrix), **span, "channels": 0}
            features |= {"num_features": config.num_mel_bins, "sampling_rate": config.sample_rate}
            features |= {"frame_shift": 1 / FRAMES_PER_SECOND, "storage_type": writer.name}
            features |= {"storage_path": writer.storage_path}
            features |= {"storage_key": writer.write(str(number), matrix)}
            head = {"id": "@id", **span, "channel": 0}
            said = head | {"recording_id": "@id", "text": "@text", "speaker": str(number)}
            audio = recording_record("@id", path, AudioInfo(config.sample_rate, len(samples), 1))
            parts = {"supervisions": [said], "recording": audio, "features": features}
            lines.append(json.dumps(head | parts | {"type": "MonoCut"}) + "\n")
    return lines


def _texts(
    units: list[str], lengths: np.ndarray, space: str, rng: np.random.Generator
) -> Iterator[str]:
    for block in np.split(lengths, range(_BLOCK, len(lengths), _BLOCK)):
        ranks = (len(units) + 1) ** rng.random(block.sum()) - 1  # Zipf's law
        drawn, ends = [units[rank] for rank in ranks.astype(int).tolist()], block.cumsum().tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            yield space.join(drawn[start:end])


def write_generated(work: WorkDir, corpus: Corpus, cuts: int, recordings: int = 300) -> None:
    """Write what stages 1 and 2 would leave for training, with no dev part."""
    rng = np.random.default_rng(0)
    durations, units = _durations(corpus, recordings, rng), _units(corpus, rng)
    lines = _write_recordings(work, durations, rng)
    picks = rng.integers(recordings, size=cuts)
    lengths = np.ceil(durations[picks] * _UNITS_PER_SECOND[corpus] * rng.uniform(0.8, 1.2, cuts))
    texts = _texts(units, lengths.astype(int), " " * (corpus == "librispeech"), rng)
    with gzip.open(Manifests(work.fbank, corpus).path("train"), "wt", 1, "utf-8") as file:
        for number, (pick, text) in enumerate(zip(picks.tolist(), texts, strict=True)):
            file.write(lines[pick].replace("@id", f"cut-{number:09}").replace("@text", text))
    tokenizer: Tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *units])
    if corpus == "librispeech":
        sample = list(_texts(units, np.full(500, 30), " ", rng))
        tokenizer = SentencePieceTokenizer.train(sample, _BPE_PIECES)
    tokenizer.save(work.data / "lang_generated")
    ManifestIndex(Manifests(work.fbank, corpus).path("train")).token_counts(tokenizer)


def write_mls(root: Path, cuts: int, words_per_cut: int, *, as_tables: bool = False) -> None:
    """Write a corpus in MLS's layout, for stages 1 and 2. Its files are 0.1 s of noise each.

    With `as_tables`, each part's text is in a table for the custom recipe.
    """
    rng = np.random.default_rng(0)
    words = [word.lower() for word in _units("librispeech", rng)]
    for part, count in (("train", cuts), ("dev", 100), ("test", 100)):
        (root / part).mkdir(parents=True)
        listing = root / f"{part}.tsv" if as_tables else root / part / "transcripts.txt"
        with listing.open("w") as transcripts:
            transcripts.write("path\ttext\n" * as_tables)
            for number, text in enumerate(_texts(words, np.full(count, words_per_cut), " ", rng)):
                speaker, take = divmod(number, 1000)
                name = f"{part}{speaker}_1_{take:06}"
                path = root / part / f"audio/{part}{speaker}/1/{name}.flac"
                if take:  # A speaker's files are links to one, which saves disk space.
                    path.hardlink_to(path.with_stem(f"{part}{speaker}_1_{0:06}"))
                else:
                    path.parent.mkdir(parents=True)
                    soundfile.write(path, rng.normal(0, 0.1, 1600), 16000)
                transcripts.write(f"{path.relative_to(root) if as_tables else name}\t{text}\n")
