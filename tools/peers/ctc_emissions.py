"""CTC outputs to benchmark decoders on, each with a 3-gram, a tuning half and a test half."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import kaldialign
import numpy as np
import soundfile
import torch
from tqdm import tqdm

from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError
from nunatak.files import atomic_write, read_lines
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from nunatak.text.words import split_words

MODEL = "facebook/wav2vec2-base-960h"
LETTERS = ["<blk>", "▁", *"'ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


@dataclass(frozen=True)
class Speech:
    log_probs: list[np.ndarray]  # (frames, tokens) for each utterance
    references: list[list[str]]

    def errors(self, texts: list[str]) -> int:
        pairs = zip(self.references, map(split_words, texts), strict=True)
        return sum(kaldialign.edit_distance(*pair)["total"] for pair in pairs)


@dataclass(frozen=True)
class Case:
    tokens: list[str]  # The blank is first.
    spellings: dict[str, list[int]]  # each LM word's tokens, for a decoder that needs a lexicon
    arpa: Path
    tuning: Speech
    test: Speech


def transcripts(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    paths = sorted(folder.rglob("*.trans.txt"))
    if not paths:
        raise UserError(f"{folder} holds no LibriSpeech transcripts. Check --corpus-dir.")
    for path in paths:
        for _, line in read_lines(path):
            name, *words = line.split()
            yield path.with_name(f"{name}.flac"), words


def halves(corpus: Path, per_speaker: int) -> list[list[tuple[Path, list[str]]]]:
    """dev-clean's utterances, in two halves that share no speaker."""
    speakers = sorted(path for path in (corpus / "dev-clean").iterdir() if path.is_dir())
    return [
        [pair for speaker in speakers[i::2] for pair in sorted(transcripts(speaker))[:per_speaker]]
        for i in (0, 1)
    ]


def wav2vec2(corpus: Path, per_speaker: int, cache: Path) -> Case:
    text = [words for _, words in transcripts(corpus / "train-clean-5")]
    train_ngram(text, 3, cache / "english.arpa")
    tuning, test = (
        Speech(_run_model([path for path, _ in half], cache), [words for _, words in half])
        for half in halves(corpus, per_speaker)
    )
    spellings = {word: [*map(LETTERS.index, word), 1] for words in text for word in words}
    return Case(LETTERS, spellings, cache / "english.arpa", tuning, test)


def _run_model(recordings: list[Path], cache: Path) -> list[np.ndarray]:
    paths = {recording: cache / f"{recording.stem}.npy" for recording in recordings}
    if missing := [recording for recording, path in paths.items() if not path.is_file()]:
        from transformers import AutoProcessor, Wav2Vec2ForCTC

        processor = AutoProcessor.from_pretrained(MODEL)
        model = Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
        vocabulary = processor.tokenizer.get_vocab()
        columns = [vocabulary[name] for name in ["<pad>", "|", *LETTERS[2:]]]
        for recording in tqdm(missing, desc="wav2vec2"):
            samples, rate = soundfile.read(recording, dtype="float32")
            inputs = processor(samples, sampling_rate=rate, return_tensors="pt").input_values
            with torch.no_grad(), atomic_write(paths[recording]) as file:
                np.save(file, model(inputs).logits[0][:, columns].log_softmax(-1).numpy())
    return [np.load(path) for path in paths.values()]


def unsure(corpus: Path, per_speaker: int, cache: Path) -> Case:
    """wav2vec2's logits times 0.4, which are as flat as a weak model's."""
    case = wav2vec2(corpus, per_speaker, cache)
    tuning, test = (
        replace(half, log_probs=[_normalized(0.4 * each) for each in half.log_probs])
        for half in (case.tuning, case.test)
    )
    return replace(case, tuning=tuning, test=test)


def pieces(corpus: Path, per_speaker: int, cache: Path) -> Case:
    """Synthetic outputs over 500 word pieces, which spell dev-clean's transcripts."""
    text = [words for _, words in transcripts(corpus / "train-clean-5")]
    tokenizer = SentencePieceTokenizer.train(list(map(" ".join, text)), 500, piece_model="unigram")
    spoken = [[words for _, words in half] for half in halves(corpus, per_speaker)]
    return _synthetic(tokenizer, text, spoken, cache / "english.arpa")


def characters(corpus: Path, per_speaker: int, cache: Path) -> Case:
    """Synthetic outputs and text: 4,300 Han characters in 30,000 words, by Zipf's law."""
    rng, alphabet = random.Random(0), [chr(0x4E00 + i) for i in range(4300)]

    def zipf(items: list[str], count: int) -> list[str]:
        return rng.choices(items, 1 / np.arange(10, 10 + len(items)), k=count)  # type: ignore[arg-type]

    letters = iter(zipf(alphabet, 60_000))
    words = iter(zipf([next(letters) + next(letters) for _ in range(30_000)], 400_000))
    text = [list("".join(next(words) for _ in range(8))) for _ in range(50_000)]
    size, tokenizer = 20 * per_speaker, CharTokenizer.train(["".join(alphabet)])
    spoken = [text[:size], text[size : 2 * size]]
    return _synthetic(tokenizer, text[2 * size :], spoken, cache / "characters.arpa")


def _synthetic(
    tokenizer: Tokenizer, text: list[list[str]], spoken: list[list[list[str]]], arpa: Path
) -> Case:
    """Each token is a spike amid four blanks. Four random rivals beat it one time in twelve."""
    rng, size = np.random.default_rng(0), tokenizer.vocab_size

    def outputs(words: list[str]) -> np.ndarray:
        tokens = tokenizer.encode(" ".join(words))
        logits = rng.normal(size=(5 * len(tokens), size))
        logits[:, 0] += 16
        for frame, token in zip(logits[2::5], tokens, strict=True):
            frame[rng.integers(3, size, 4)] = rng.normal(13, 3, 4)
            frame[0], frame[token] = 12, 19
        return _normalized(logits)

    train_ngram(text, 3, arpa)
    spellings = {word: tokenizer.encode(word) for word in {w for words in text for w in words}}
    tuning, test = (Speech(list(map(outputs, half)), half) for half in spoken)
    return Case(tokenizer.symbols, spellings, arpa, tuning, test)


def _normalized(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits, dtype=torch.float32).log_softmax(dim=1).numpy()


CASES = {each.__name__: each for each in (wav2vec2, unsure, pieces, characters)}
