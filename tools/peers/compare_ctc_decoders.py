#!/usr/bin/env python3
"""Compare nunatak.CtcDecoder with flashlight-text and pyctcdecode, at the same n-gram and beam.

Needs transformers, flashlight-text, kenlm and pyctcdecode; see RESULTS.md. Each decoder's scales
are tuned on one half of a case, and the figures are from the other. A call decodes one utterance.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ctc_emissions import CASES, Case, Speech

import nunatak
from nunatak.errors import report_errors

Decode = Callable[[np.ndarray], str]
Maker = Callable[..., Decode]  # It takes the beam size, and then one value from each grid.
LM_SCALES, BONUSES = (0.5, 0.05, 0.1, 0.2, 0.35, 0.7, 1.0), (1.0, -2.0, -1.0, 0.0, 2.0, 3.0)
UNKNOWN_OFFSETS = (-10.0, -5.0, -2.0, 0.0)  # pyctcdecode's third scale
LOG_10 = 2.302585


def ours(case: Case) -> Maker:
    def make(beam_size: int, scale: float, bonus: float) -> Decode:
        decoder = nunatak.CtcDecoder(case.tokens, 0, case.arpa, beam_size, scale, bonus)
        return lambda log_probs: decoder.decode(log_probs).text

    return make


def pyctcdecode(case: Case) -> Maker:
    from pyctcdecode import build_ctcdecoder

    has_pieces = any(len(token) > 1 and token[0] == "▁" for token in case.tokens)
    labels = ["", *(" " if token == "▁" and not has_pieces else token for token in case.tokens[1:])]
    peer = build_ctcdecoder(labels, str(case.arpa))

    def make(beam_size: int, alpha: float, beta: float, unknown_offset: float) -> Decode:
        peer.reset_params(alpha=alpha, beta=beta, unk_score_offset=unknown_offset)
        return partial(peer.decode, beam_width=beam_size)

    return make


def flashlight(case: Case) -> Maker:
    """Pruned for speed: 8 tokens a frame, and pyctcdecode's threshold of 10 nats.

    Its vocabulary is closed, so words outside the LM are errors.
    """
    from flashlight.lib.text import decoder as fl
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words = Dictionary([*case.spellings, "<unk>"])
    lm, trie = KenLM(str(case.arpa), words), fl.Trie(len(case.tokens), 1)
    for number, spelling in enumerate(case.spellings.values()):
        trie.insert(spelling, number, lm.score(lm.start(False), number)[1])
    trie.smear(fl.SmearingMode.MAX)
    names, has_space = [*case.spellings, "<unk>"], case.tokens[1] == "▁"

    def make(beam_size: int, scale: float, bonus: float) -> Decode:
        options = fl.LexiconDecoderOptions(
            beam_size, 8, 10, scale * LOG_10, bonus, -np.inf, 0, False, fl.CriterionType.CTC
        )
        peer = fl.LexiconDecoder(options, trie, lm, int(has_space), 0, len(names) - 1, [], False)

        def decode(log_probs: np.ndarray) -> str:
            found = peer.decode(log_probs.ctypes.data, *log_probs.shape)
            return " ".join(names[i] for i in found[0].words if i >= 0) if found else ""

        return decode

    return make


def greedy(case: Case, log_probs: np.ndarray) -> str:
    path = (token for token, _ in itertools.groupby(log_probs.argmax(axis=1).tolist()) if token)
    return "".join(case.tokens[token] for token in path).replace("▁", " ")


def tune(make: Maker, grids: Sequence[Sequence[float]], speech: Speech) -> tuple[float, ...]:
    """Coordinate descent at beam 8, from each grid's first value."""
    errors: dict[tuple[float, ...], int] = {}
    best, before = tuple(grid[0] for grid in grids), None
    while best != before:
        before = best
        for axis, grid in enumerate(grids):
            for point in [(*best[:axis], value, *best[axis + 1 :]) for value in grid]:
                if point not in errors:
                    errors[point] = speech.errors(list(map(make(8, *point), speech.log_probs)))
            best = min(errors, key=errors.__getitem__)
    return best


def compare(decoders: dict[str, Decode], speech: Speech, repeats: int) -> None:
    """The decoders take turns, so that they share any noise."""
    errors, times = {}, dict[str, list[float]]()
    for _, (name, decode) in itertools.product(range(repeats), decoders.items()):
        start = time.process_time()
        texts = list(map(decode, speech.log_probs))
        times.setdefault(name, []).append(time.process_time() - start)
        errors[name] = speech.errors(texts)
    frames, words = sum(map(len, speech.log_probs)), sum(map(len, speech.references))
    print(f"{'':14}{'errors':>8}{'%':>8}{'us a frame':>12}{'x flashlight':>14}")
    for name in decoders:
        seconds, peer = (statistics.median(times[each]) for each in (name, "flashlight"))
        rate, per_frame = 100 * errors[name] / words, 1e6 * seconds / frames
        print(f"{name:14}{errors[name]:8}{rate:8.2f}{per_frame:12.2f}{peer / seconds:14.2f}")


def compare_threads(decoder: nunatak.CtcDecoder, speech: Speech, repeats: int) -> None:
    times = dict[int, list[float]]()
    for _, threads in itertools.product(range(repeats), (1, 2)):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        decoder.decode_batch(speech.log_probs)
        times.setdefault(threads, []).append(time.perf_counter() - start)
    torch.set_num_threads(1)
    gain = statistics.median(times[1]) / statistics.median(times[2])
    print(f"decode_batch on two threads against one: {gain:.2f} times")


def compare_lms(case: Case, large_lm: Path, beam_size: int, repeats: int) -> None:
    decoders = [nunatak.CtcDecoder(case.tokens, 0, lm, beam_size) for lm in (case.arpa, large_lm)]
    decoders[0].decode(case.tuning.log_probs[0])  # It loads the compiled code.
    times = np.zeros((repeats, 2))
    for run, which in np.ndindex(times.shape):
        start = time.process_time()
        list(map(decoders[which].decode, case.test.log_probs))
        times[run, which] = time.process_time() - start
    ratios = times[:, 0] / times[:, 1]
    print(f"{np.median(ratios):.2f} of the small LM's speed, and {ratios[0]:.2f} in the first run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus-dir", type=Path, required=True, help="LibriSpeech folder.")
    parser.add_argument("--cache-dir", type=Path, required=True, help="For outputs and LMs.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--beam-sizes", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--per-speaker", type=int, default=10, help="Utterances per speaker.")
    parser.add_argument("--repeats", type=int, default=5, help="Runs, of which the median counts.")
    parser.add_argument("--threads", action="store_true", help="Time two threads, and no peer.")
    parser.add_argument("--large-lm", type=Path, help="Time this ARPA file, and no peer.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for title in args.cases:
        case = CASES[title](args.corpus_dir, args.per_speaker, args.cache_dir)
        if args.threads or args.large_lm:
            for beam_size in args.beam_sizes:
                print(f"{title}, beam {beam_size}: ", end="")
                if args.large_lm:
                    compare_lms(case, args.large_lm, beam_size, args.repeats)
                if args.threads:
                    decoder = nunatak.CtcDecoder(case.tokens, 0, case.arpa, beam_size)
                    compare_threads(decoder, case.test, args.repeats)
            continue
        makers = {"nunatak": ours(case), "flashlight": flashlight(case)}
        if "▁" in "".join(case.tokens):  # pyctcdecode scores its LM only at spaces.
            makers["pyctcdecode"] = pyctcdecode(case)
        scales = {}
        for name, make in makers.items():
            grids = [LM_SCALES, BONUSES, *([UNKNOWN_OFFSETS] if name == "pyctcdecode" else [])]
            scales[name] = tune(make, grids, case.tuning)
        words = sum(map(len, case.test.references))
        print(f"\n{title}: {len(case.test.references)} utterances, {words} words; scales {scales}")
        for beam_size in args.beam_sizes:
            print(f"beam {beam_size}")
            decoders = {name: make(beam_size, *scales[name]) for name, make in makers.items()}
            compare({"greedy": partial(greedy, case), **decoders}, case.test, args.repeats)


if __name__ == "__main__":
    with report_errors():
        main()
