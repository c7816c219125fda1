"""A transducer's searches against an exhaustive one, in batches, and a few frames at a time."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import nunatak
from nunatak.audio.io import read_audio
from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import SearchFolders
from nunatak.decoding.lm.hotwords import Hotwords
from nunatak.decoding.methods import AttentionRescoring, ModifiedBeamSearch
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.runtime.precision import PrecisionConfig
from support.beam_cases import LENGTH_BONUS, LM_SCALE, SETUPS, make, readings
from support.fast_paths import SMALL
from support.lm_scores import oracle
from support.small_models import TRANSDUCER, make_asr_task

BEAM = "modified_beam_search"


def opened(setup, folder, method=BEAM, *, boosted=False, variant=None, **options):
    """A search over a random transducer, and its language model."""
    tokenizer, lm = make(setup, folder)
    torch.manual_seed(len(setup))
    task = make_asr_task([tokenizer], **SMALL | TRANSDUCER).eval()
    for parameter in task.model.transducer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    task.model.transducer.output.bias.data[1] = -1000  # Training never gives <sos/eos>.
    if method == BEAM:
        options |= {"length_bonus": LENGTH_BONUS}
        options |= {"lm": folder / "lm.arpa", "lm_scale": LM_SCALE} if lm else {}
    if boosted:
        (folder / "hotwords.txt").write_text("AB A" if tokenizer.has_words else "天天")
        options |= {"hotwords": folder / "hotwords.txt", "hotword_boost": 0.9}
    model = AcousticModel(task, Path(), torch.device("cpu"), PrecisionConfig(), variant)
    methods = choose_methods({"method": method, **options}, ["method"])
    return open_search(model, methods, SearchFolders(None, folder)), lm


@dataclass(frozen=True)
class RescoredBeam(AttentionRescoring, ModifiedBeamSearch):
    name = "rescored-beam"


def random_outputs(lengths):
    """NaN in the padding shows if it is ever used."""
    torch.manual_seed(0)
    hidden, lengths = torch.randn(len(lengths), max(lengths), 32), torch.tensor(lengths)
    hidden[torch.arange(hidden.size(1)) >= lengths[:, None]] = torch.nan
    return Outputs({"hidden": hidden}, lengths)


@torch.no_grad()
def all_sequences(head, hidden, penalty):
    """Each token sequence's log-probability, over all its paths of one token or blank a frame."""
    totals = {(): 0.0}
    for frame in head.project_frames(hidden):
        longer = {}
        for tokens, total in totals.items():
            logits = head.join(frame, head.predict(torch.tensor([(-1, 0, *tokens)[-2:]])))[0]
            logits[0] -= penalty
            for token, score in enumerate(logits.log_softmax(dim=0).tolist()):
                key = (*tokens, token) if token > 2 else tokens
                longer[key] = np.logaddexp(longer.get(key, -math.inf), total + score)
        totals = longer
    return totals


@pytest.mark.parametrize("boosted", [False, True])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_wide_beam_equals_exhaustive_search(tmp_path, monkeypatch, setup, boosted):
    monkeypatch.setattr("nunatak.decoding.beam.transducer.HOTWORD_REACH", 1000)
    penalty = 0.7 * boosted
    search, lm = opened(setup, tmp_path, boosted=boosted, nbest=600, blank_penalty=penalty)
    tokenizer, outputs = search.model.tokenizer, random_outputs([3, 4, 1])
    phrase, edge = ("AB A", " ") if tokenizer.has_words else ("天天", "")
    reward = boosted * 0.9 * len(tokenizer.encode(phrase))
    for row, found in enumerate(search(outputs)):
        expected, hidden = {}, outputs.slice(row)["hidden"][0]
        for tokens, am in all_sequences(search.transducer, hidden, penalty).items():
            text = tokenizer.decode(tokens)
            padded = edge + text + edge
            hits = sum(padded.startswith(edge + phrase + edge, i) for i in range(len(padded)))
            for units in readings(tokens, tokenizer, lm, setup):
                lm_score = oracle(lm).score(units) if lm else 0
                score = am + LM_SCALE * lm_score + LENGTH_BONUS * len(units) + reward * hits
                expected[text] = max(expected.get(text, (-1e9,)), (score, am, lm_score))
        assert sorted(h.text for h in found) == sorted(expected)
        assert [h.score for h in found] == sorted((h.score for h in found), reverse=True)
        for h in found:
            assert (h.score, h.am_score, h.lm_score) == pytest.approx(expected[h.text], abs=1e-4)
            frames = [timed.start for timed in h.timed]
            assert frames == sorted(set(frames)) and set(frames) <= set(range(len(hidden)))


def paths_of(hypotheses):
    return [[timed[:3] for timed in hypothesis.timed] for hypothesis in hypotheses]


CASES = [("no lm", "greedy_search", {})]
CASES += [(setup, BEAM, {"nbest": 4, "boosted": True}) for setup in SETUPS]
CASES += [("no lm", BEAM, {"length_norm": True})]
LENGTHS = [70, 7, 43, 1, 70]


def test_greedy_search_runs_under_autocast_as_in_validation(tmp_path):
    search, _ = opened("no lm", tmp_path, "greedy_search")
    outputs = random_outputs([3, 2])
    wanted = search.greedy_paths(outputs, 0)
    with torch.autocast("cpu", torch.bfloat16):
        found = search.greedy_paths(outputs, 0)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.1)


def test_length_norm_ranks_by_the_score_per_token_as_icefall_does(tmp_path):
    plain, normed = (
        opened("no lm", tmp_path, nbest=4, length_norm=on)[0](random_outputs([9, 3, 5, 2]))
        for on in (False, True)
    )
    wanted = [max(found, key=lambda each: each.score / (len(each.tokens) + 2)) for found in plain]
    assert [found[0] for found in normed] == wanted != [found[0] for found in plain]


@pytest.mark.parametrize(("setup", "method", "options"), CASES)
def test_neither_the_batch_nor_the_steps_of_a_stream_change_anything(
    tmp_path, setup, method, options
):
    search, _ = opened(setup, tmp_path, method, variant={"chunk_size": 16}, **options)
    outputs, rng = random_outputs(LENGTHS), np.random.default_rng(0)
    wanted = [paths_of(found) for found in search(outputs)]
    assert wanted == [paths_of(search(outputs.slice(row))[0]) for row in range(len(LENGTHS))]

    states, done = [search.start() for _ in LENGTHS], [0] * len(LENGTHS)
    settled = [[] for _ in LENGTHS]
    while rows := [row for row, length in enumerate(LENGTHS) if done[row] < length]:
        rows = rng.permutation(rows)[: rng.integers(1, 4)].tolist()
        parts = [outputs.slice(row, done[row], done[row] + rng.integers(1, 9)) for row in rows]
        steps = search.advance([states[row] for row in rows], Outputs.join(parts))
        for row, part, progress in zip(rows, parts, steps, strict=True):
            done[row] += int(part.lengths)
            settled[row] += progress.settled
            assert done[row] - 40 <= progress.settled_frames <= done[row]  # This is 1.6 s.
            assert len(settled[row]) == sum(
                each.start < progress.settled_frames for each in settled[row]
            )
    for state, tokens, paths in zip(states, settled, wanted, strict=True):
        assert [timed[:3] for timed in (*tokens, *search.endings(state)[0])] == paths[0]


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [{}, {"chunk_size": 16, "left_context_frames": 64}])
def test_a_hotword_that_is_half_spoken_changes_no_word(causal_checkpoint, real_data, chunks):
    search = nunatak.Recognizer(causal_checkpoint, method=BEAM, **chunks)._search
    model, paths = search.model, sorted(real_data.glob("zipformer/wavs/*.flac"))
    outputs = model.encode(model.batch([read_audio(path, 16000) for path in paths]), search.reads)

    def texts(phrases):
        search._hotwords = Hotwords(dict.fromkeys(phrases, 1.5), model.tokenizer)
        return [found[0].text for found in search(outputs)]

    plain = [found[0].text for found in search(outputs)]
    assert texts(["FOUR ZERO THREE NINE ONE"])[3] == plain[3] == "FOUR ZERO THREE SEVEN"
    for ending in ("EIGHT", "NINE ONE"):
        assert texts(" ".join([*text.split()[:2], ending]) for text in plain) == plain


@pytest.mark.parametrize("chunk_size", [None, 16])
def test_a_long_hotword_corrects_its_first_word(tmp_path, chunk_size):
    """The phrase lasts for several settlings of a stream."""
    variant = chunk_size and {"chunk_size": chunk_size}
    search, _ = opened("no lm", tmp_path, variant=variant)
    tokenizer, phrase = search.model.tokenizer, "AB BA AAB BBA"
    tokens = tokenizer.encode(phrase)
    logits = torch.zeros(8 * len(tokens), tokenizer.vocab_size)
    logits[:, 0] = 20
    logits[range(0, len(logits), 8), tokens] = 40
    first = tokens.index(tokenizer.symbols.index("A"))
    logits[8 * first, tokenizer.symbols.index("B")] = 42
    search.transducer.project_frames = torch.nn.Identity()
    search.transducer.next_token = lambda frame, predicted, _: frame.log_softmax(-1).expand(
        -1, predicted.size(1), -1
    )
    outputs = Outputs({"hidden": logits[None]}, torch.tensor([len(logits)]))
    assert search(outputs)[0][0].text == "BB BA AAB BBA" and len(logits) > 80
    search._hotwords = Hotwords({phrase: 1.5}, tokenizer)
    assert search(outputs)[0][0].text == phrase


@pytest.mark.parametrize("blank_bias", [-5, 2, 4, 50])
@torch.no_grad()
def test_greedy_search_by_labels_equals_one_by_frames(tmp_path, blank_bias):
    head, outputs = (
        opened("no lm", tmp_path, "greedy_search")[0].transducer,
        random_outputs(LENGTHS),
    )
    head.output.bias[0] += blank_bias
    first = head.first_context(len(LENGTHS), torch.device("cpu"))
    found = head.greedy_paths(outputs["hidden"], outputs.lengths, first, 0.5)
    for row, (tokens, scores, last) in enumerate(zip(*found, strict=True)):
        context, wanted = first[0].tolist(), torch.zeros(max(LENGTHS), 2)
        for time, frame in enumerate(head.project_frames(outputs.slice(row)["hidden"][0])):
            predicted = head.predict(torch.tensor([context]))[0]
            score, token = head.next_token(frame, predicted, 0.5).max(0)
            wanted[time] = torch.tensor([token if token > 2 else 0, score])
            context = [*context[1:], int(token)] if token > 2 else context
        torch.testing.assert_close(torch.stack([tokens, scores], dim=1), wanted)
        assert last.tolist() == context


@pytest.mark.parametrize("method", ["greedy_search", BEAM])
def test_a_blank_penalty_gives_more_tokens(tmp_path, method):
    counts = []
    for penalty in (0, 5):
        search, _ = opened("no lm", tmp_path, method, blank_penalty=penalty)
        search.transducer.output.bias.data[0] += 3
        counts.append(sum(len(found[0].tokens) for found in search(random_outputs(LENGTHS))))
    assert all(fewer < more for fewer, more in itertools.pairwise(counts))


def test_the_attention_decoder_rescores_the_whole_beam_and_keeps_its_times(tmp_path):
    tokenizer, _ = make("no lm", tmp_path)
    torch.manual_seed(0)
    task = make_asr_task([tokenizer], **SMALL | TRANSDUCER | {"att_rate": 0.3}).eval()
    model = AcousticModel(task, Path(), torch.device("cpu"), PrecisionConfig())
    outputs, folders = random_outputs([6, 6]), SearchFolders(None, tmp_path)
    first = open_search(model, [ModifiedBeamSearch(nbest=4)], folders)(outputs)
    search = open_search(model, [RescoredBeam(attention_scale=50)], folders)
    for before, after in zip(first, search(outputs), strict=True):
        totals = {h.timed: h.score - 50 * h.rescores["attention"] for h in after}
        assert totals == pytest.approx({h.timed: h.score for h in before}, abs=1e-3)
        assert [h.score for h in after] == sorted((h.score for h in after), reverse=True)
    spoken = max(after, key=lambda h: len(h.text))
    [words] = search.align(outputs, [spoken])
    assert [word.text for word in words] == spoken.text.split() != []
