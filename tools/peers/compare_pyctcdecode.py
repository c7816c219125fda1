#!/usr/bin/env python3
"""Compare the beam search with pyctcdecode on the same log-probabilities, n-gram and beam.

Needs transformers, pyctcdecode and kenlm; see RESULTS.md. Each side's scales are
tuned on half of dev-clean's speakers, and the figures are from the other half, on one thread.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import kaldialign
import soundfile
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from nunatak.decoding.ctc.greedy import GreedySearch
from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError, report_errors
from nunatak.files import atomic_write, read_lines
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START
from nunatak.text.tokenizer.characters import CharTokenizer

MODEL = "facebook/wav2vec2-base-960h"
FRAMES_PER_SECOND = 50
TOKENIZER = CharTokenizer([*SPECIAL_SYMBOLS, *"'ABCDEFGHIJKLMNOPQRSTUVWXYZ", WORD_START])
LM_SCALES, LENGTH_BONUSES = (0.1, 0.2, 0.35, 0.5, 0.7), (-1.0, 0.0, 1.0, 2.0)
# pyctcdecode's third scale. Its default comes first.
UNKNOWN_OFFSETS = (-10.0, -5.0, -2.0, 0.0)

Decoder = Callable[[list[Tensor]], list[str]]


@dataclass(frozen=True)
class Speech:
    """Recordings as a model's log-probabilities, with their transcripts."""

    log_probs: list[Tensor]
    references: list[list[str]]

    def errors(self, texts: list[str]) -> int:
        pairs = zip(self.references, texts, strict=True)
        return sum(kaldialign.edit_distance(ref, text.split())["total"] for ref, text in pairs)


def transcripts(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    paths = sorted(folder.rglob("*.trans.txt"))
    if not paths:
        raise UserError(f"{folder} holds no LibriSpeech transcripts. Check --corpus-dir.")
    for path in paths:
        for _, line in read_lines(path):
            name, *words = line.split()
            yield path.with_name(f"{name}.flac"), words


def load_speech(speakers: list[Path], per_speaker: int, cache_dir: Path) -> Speech:
    pairs = [pair for speaker in speakers for pair in sorted(transcripts(speaker))[:per_speaker]]
    return Speech(cached_log_probs([p for p, _ in pairs], cache_dir), [w for _, w in pairs])


def cached_log_probs(recordings: list[Path], cache_dir: Path) -> list[Tensor]:
    """Return (frames, vocabulary) for each recording, in the order of TOKENIZER's symbols."""
    paths = {recording: cache_dir / f"{recording.stem}.pt" for recording in recordings}
    if missing := [recording for recording, path in paths.items() if not path.is_file()]:
        from transformers import AutoProcessor, Wav2Vec2ForCTC

        processor = AutoProcessor.from_pretrained(MODEL)
        model = Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
        names = {"<blk>": "<pad>", "<sos/eos>": "<s>", WORD_START: "|"}
        vocabulary = processor.tokenizer.get_vocab()
        columns = [vocabulary[names.get(symbol, symbol)] for symbol in TOKENIZER.symbols]
        for recording in tqdm(missing, desc="wav2vec2"):
            samples, rate = soundfile.read(recording, dtype="float32")
            inputs = processor(samples, sampling_rate=rate, return_tensors="pt")
            with torch.no_grad(), atomic_write(paths[recording]) as file:
                torch.save(model(inputs.input_values).logits[0][:, columns].log_softmax(-1), file)
    return [torch.load(path, weights_only=True) for path in paths.values()]


Search = GreedySearch | BeamSearch


def in_batches(search: Search, batch_size: int, log_probs: list[Tensor]) -> list[str]:
    # The longest go first, since a batch costs a step for each frame of its longest.
    order = sorted(range(len(log_probs)), key=lambda i: -len(log_probs[i]))
    texts: dict[int, str] = {}
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        batch = pad_sequence([log_probs[i] for i in rows], batch_first=True)
        results = search(batch, torch.tensor([len(log_probs[i]) for i in rows]))
        texts |= {i: hypotheses[0].text for i, hypotheses in zip(rows, results, strict=True)}
    return [texts[i] for i in range(len(order))]


def tune(make: Callable[..., Decoder], grid: list[tuple[float, ...]], speech: Speech) -> Any:
    return min(tqdm(grid, desc="tuning"), key=lambda s: speech.errors(make(*s)(speech.log_probs)))


def tuned_search(arpa_path: Path, beam_size: int, batch_size: int, speech: Speech) -> Search:
    lm = LanguageModel(arpa_path, TOKENIZER)

    def search(scale: float, bonus: float) -> Search:
        return BeamSearch(TOKENIZER, beam_size=beam_size, lm=lm, lm_scale=scale, length_bonus=bonus)

    grid: list[tuple[float, ...]] = list(itertools.product(LM_SCALES, LENGTH_BONUSES))
    best = tune(lambda *scales: partial(in_batches, search(*scales), batch_size), grid, speech)
    print(f"nunatak: (lm scale, length bonus) = {best}")
    return search(*best)


def tuned_pyctcdecode(arpa_path: Path, beam_size: int, speech: Speech) -> Decoder:
    from pyctcdecode import build_ctcdecoder

    labels = [{"<blk>": "", WORD_START: " "}.get(symbol, symbol) for symbol in TOKENIZER.symbols]
    peer = build_ctcdecoder(labels, str(arpa_path))

    def decoder(alpha: float, beta: float, unknown_offset: float) -> Decoder:
        peer.reset_params(alpha=alpha, beta=beta, unk_score_offset=unknown_offset)
        return lambda log_probs: [peer.decode(x.numpy(), beam_width=beam_size) for x in log_probs]

    grid: list[tuple[float, ...]]
    grid = list(itertools.product(LM_SCALES, LENGTH_BONUSES, UNKNOWN_OFFSETS))
    best = tune(decoder, grid, speech)
    print(f"pyctcdecode: (alpha, beta, unknown offset) = {best}")
    return decoder(*best)


def compare(decoders: dict[str, Decoder], speech: Speech, repeats: int) -> dict[str, list[str]]:
    """Print a row for each decoder and return its texts. They take turns, to share any noise."""
    texts = {}
    times: dict[str, list[float]] = {name: [] for name in decoders}
    for _, (name, decode) in itertools.product(range(repeats), decoders.items()):
        start = time.process_time()
        texts[name] = decode(speech.log_probs)
        times[name].append(time.process_time() - start)
    audio = sum(map(len, speech.log_probs)) / FRAMES_PER_SECOND
    words = sum(map(len, speech.references))
    print(f"{len(speech.references)} utterances, {words} words, {audio:.0f} s of audio")
    print(f"{'':20}{'errors':>8}{'WER %':>8}{'CPU s':>8}{'x real time':>13}{'x pyctcdecode':>15}")
    peer_seconds = statistics.median(times["pyctcdecode"])
    for name in decoders:
        errors, seconds = speech.errors(texts[name]), statistics.median(times[name])
        print(
            f"{name:20}{errors:8}{100 * errors / words:8.2f}{seconds:8.2f}"
            f"{audio / seconds:13.0f}{peer_seconds / seconds:15.2f}"
        )
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--corpus-dir", type=Path, required=True, help="LibriSpeech folder with dev-clean."
    )
    parser.add_argument(
        "--cache-dir", type=Path, required=True, help="Cache for the log-probabilities and the LM."
    )
    parser.add_argument(
        "--lm-part", default="train-clean-5", help="Part whose transcripts train the 3-gram."
    )
    parser.add_argument("--per-speaker", type=int, default=10, help="Utterances per speaker.")
    parser.add_argument("--beam-size", type=int, default=8, help="Beam size of both decoders.")
    parser.add_argument("--batch-size", type=int, default=64, help="Batch sizes, in utterances.")
    parser.add_argument(
        "--repeats", type=int, default=5, help="Number of runs, whose median is reported."
    )
    args = parser.parse_args()

    arpa_path = args.cache_dir / "3gram.arpa"
    train_ngram((words for _, words in transcripts(args.corpus_dir / args.lm_part)), 3, arpa_path)
    speakers = sorted(path for path in (args.corpus_dir / "dev-clean").iterdir() if path.is_dir())
    tuning, test = (load_speech(speakers[i::2], args.per_speaker, args.cache_dir) for i in (0, 1))

    torch.set_num_threads(1)
    search = tuned_search(arpa_path, args.beam_size, args.batch_size, tuning)
    sizes = sorted({1, 16, args.batch_size, len(test.log_probs)})
    ours = {f"nunatak, batch {size}": partial(in_batches, search, size) for size in sizes}
    decoders: dict[str, Decoder] = {
        "greedy": partial(in_batches, GreedySearch(TOKENIZER), args.batch_size),
        "pyctcdecode": tuned_pyctcdecode(arpa_path, args.beam_size, tuning),
    }
    texts = compare(decoders | ours, test, args.repeats)
    if len({tuple(texts[name]) for name in ours}) > 1:
        sys.exit("The text depends on the batch size.")
    print("The text is the same at every batch size.")


if __name__ == "__main__":
    with report_errors():
        main()
