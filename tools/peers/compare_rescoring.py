#!/usr/bin/env python3
"""Measure --neural-lm rescoring on wav2vec2-base-960h's outputs for LibriSpeech's dev-clean.

Needs transformers. Scales are tuned on half of the speakers, over decode.py's grids, and the
figures are from the other half. The model's outputs and the LM's scores are cached.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from ctc_emissions import Speech, wav2vec2
from tqdm import tqdm

import nunatak
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.methods import NEURAL_NBEST, CtcBeamSearch
from nunatak.decoding.neural.loading import load_scorer
from nunatak.decoding.neural.scorer import TextScorer
from nunatak.errors import report_errors
from nunatak.evaluation.tuning import as_flags, search_grid
from nunatak.files import json_line
from nunatak.text.tokenizer.token_list import read_token_list

Scales = Mapping[str, float]
Lists = list[list[Hypothesis]]


def tuned(method: CtcBeamSearch, names: list[str], errors: Callable[[Scales], int]) -> Scales:
    grids = {name: method.scales()[name].grid for name in names}
    start = {name: getattr(method, name) for name in names}
    return search_grid(start, grids, lambda points: [errors(point) for point in points])


def lm_scores(scorer: TextScorer, lists: Lists, cache: Path) -> dict[str, float]:
    """Each text's score. A run that is interrupted keeps what it has scored."""
    with (cache / f"scores-{scorer.source.hash}.jsonl").open("a+", encoding="utf-8") as file:
        file.seek(0)
        known = {text: score for line in file for text, score in json.loads(line).items()}
        for found in tqdm(lists, desc=scorer.source.name):
            if texts := [each.text for each in found if each.text not in known]:
                new = dict(zip(texts, scorer(texts), strict=True))
                print(json_line(new), end="", file=file, flush=True)
                known |= new
    return known


def rescored(lists: Lists, scores: Mapping[str, float], scales: Scales) -> list[str]:
    def total(each: Hypothesis) -> float:
        bonus = scales["neural_length_bonus"] * len(each.text.split())
        bonus += scales.get("lm_scale_offset", 0) * each.lm_score
        return each.score + scales["neural_lm_scale"] * scores[each.text] + bonus

    return [max(found, key=total).text for found in lists]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus-dir", type=Path, required=True, help="LibriSpeech's folder")
    parser.add_argument("--cache-dir", type=Path, required=True)
    parser.add_argument("--per-speaker", type=int, default=10, help="utterances")
    parser.add_argument("--neural-lm", type=Path, default=Path("openai-community/gpt2"))
    parser.add_argument("--lm", type=Path, help="a first-pass n-gram, as an ARPA file")
    parser.add_argument("--beam-size", type=int, default=NEURAL_NBEST)
    parser.add_argument(
        "--margin", type=float, default=1e9, help="drop what is this many nats below the best"
    )
    args = parser.parse_args()
    args.cache_dir.mkdir(parents=True, exist_ok=True)
    case = wav2vec2(args.corpus_dir, args.per_speaker, args.cache_dir)
    method, tokenizer = CtcBeamSearch(neural_lm=args.neural_lm), read_token_list(case.tokens, 0)
    decoder = nunatak.CtcDecoder(case.tokens, 0, args.lm, args.beam_size)

    def first_pass(speech: Speech, scales: Scales, n: int) -> Lists:
        decoder.lm_scale, decoder.length_bonus = scales.get("lm_scale", 0), scales["length_bonus"]
        lists = (decoder.decode_nbest(each, n) for each in speech.log_probs)
        return [[h for h in found if h.score >= found[0].score - args.margin] for found in lists]

    first = tuned(
        method,
        ["lm_scale", "length_bonus"] if args.lm else ["length_bonus"],
        lambda scales: case.tuning.errors([f[0].text for f in first_pass(case.tuning, scales, 1)]),
    )
    dev, test = (first_pass(half, first, args.beam_size) for half in (case.tuning, case.test))
    scorer = load_scorer(args.neural_lm.absolute(), tokenizer, torch.device("cpu"))
    scores = lm_scores(scorer, dev + test, args.cache_dir)
    second = tuned(
        method,
        ["neural_lm_scale", "neural_length_bonus", *(["lm_scale_offset"] if args.lm else [])],
        lambda scales: case.tuning.errors(rescored(dev, scores, scales)),
    )
    paths = (itertools.groupby(each.argmax(axis=1).tolist()) for each in case.test.log_probs)
    greedy = case.test.errors([tokenizer.decode(token for token, _ in path) for path in paths])
    oracle = sum(
        min(Speech([], [words]).errors([each.text]) for each in found)
        for words, found in zip(case.test.references, test, strict=True)
    )
    words = sum(map(len, case.test.references))
    print(f"{len(test)} utterances, {words} words, {sum(map(len, test))} hypotheses")
    for name, errors in {
        "greedy": greedy,
        f"beam search, {as_flags(first)}": case.test.errors([found[0].text for found in test]),
        f"rescored, {as_flags(second)}": case.test.errors(rescored(test, scores, second)),
        "oracle": oracle,
    }.items():
        print(f"{errors} errors, WER {errors / words:.2%}, {errors / greedy - 1:+.1%}: {name}")


if __name__ == "__main__":
    with report_errors():
        main()
