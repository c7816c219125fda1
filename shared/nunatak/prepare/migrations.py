"""Keeps a data/ of an earlier release up to date, and finds the parts that format 1 misread.

These migrations read audio or tokens, which the layer of `runtime.migrations` cannot.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nunatak.audio.io import AudioError, channels_cancel
from nunatak.data.corpus import Split, Utterance
from nunatak.data.cuts import Cut, load_channels, load_features, read_manifest
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.prepare.records import audio_path
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.words import split_words

# The mean difference between features of the same audio is below this. lilcom adds 0.008.
_SAME_FEATURES = 0.05
WORDS_BY_SCRIPT = "words by script"  # Added to the key of an LM or HLG that format 1 got wrong.


def stamped_fields(utterance: Utterance) -> tuple[object, ...]:
    """An utterance without the fields that earlier releases lacked, so their stamps still match."""
    return utterance[:-3] if utterance.in_shar else utterance[:-4]


def cancelling_file(cuts: Iterable[Cut], fbank: Path) -> Path | None:
    """A recording whose channels cancel out, which format 1 averaged all the same."""
    for cut in cuts:
        with suppress(AudioError):  # It is among the faults already.
            is_mixed = not isinstance(cut["channel"], int)
            if is_mixed and channels_cancel(load_channels(cut, fbank)[0]):
                return audio_path(cut["recording"])
    return None


def holds_features(manifest: Path, fbank: Path, matrices: dict[str, np.ndarray]) -> bool:
    """Whether a shard with no audio checksum has these features, as after a copy of its audio."""
    with suppress(UserError):  # A damaged archive does not show that the audio has changed.
        for cut in read_manifest(manifest):
            old, new = load_features(cut, fbank), matrices.get(cut["id"])
            if new is None or old.shape != new.shape or abs(old - new).mean() > _SAME_FEATURES:
                return False
    return True


def split_of_manifests(recordings: Manifests, split: Split) -> Iterator[Utterance]:
    """Up to format 2 there was no split history, so manifests of the same `split` stand for it."""
    # While stage 1 runs, the work folder still remembers the flags of the run before.
    flags = WorkDir(recordings.folder.parent.parent).remembered()
    if not flags or any(float(flags.get(k) or v) != v for k, v in split.options.items()):
        return
    supervisions = Manifests(recordings.folder, recordings.corpus, "supervisions")
    for part in recordings.parts():
        sources = {r["id"]: r["sources"] for r in read_manifest(recordings.path(part))}
        for s in read_manifest(supervisions.path(part)):
            yield Utterance(
                part="train" if part.startswith("train") else part,
                id=s["id"],
                audio=Path(next((f["source"] for f in sources[s["recording_id"]]), s["id"])),
                text=s["text"],
                speaker=s.get("speaker", ""),
                start=s["start"],
                end=s["start"] + s["duration"],
            )


def lm_had_other_words(texts: Iterable[str] | None, tokenizer: Tokenizer) -> bool:
    """Whether an LM of format 1 has other words than `split_words` finds.

    It split at spaces if the tokens had one, and else into characters. `texts` are the training
    transcripts, or None for a text that is too long to read only to find this out.
    """
    if tokenizer.has_words:
        return tokenizer.has_unspaced
    if texts is None:
        texts = ["".join(tokenizer.symbols[len(SPECIAL_SYMBOLS) :])]
    return any(len(word) > 1 for text in texts for word in split_words(text))


def graph_revisions(tokenizer: Tokenizer) -> Sequence[str]:
    """What an HLG's cache key must add for these tokens."""
    is_plain = tokenizer.is_characters and not tokenizer.has_words
    return [WORDS_BY_SCRIPT] if tokenizer.has_unspaced and not is_plain else []
