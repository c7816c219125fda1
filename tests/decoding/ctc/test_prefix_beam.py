import itertools
import random

import pytest
import torch
from torch.nn.functional import ctc_loss

from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.lm.hotwords import Hotwords
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError
from nunatak.text.tokenizer.characters import CharTokenizer
from support.beam_cases import LENGTH_BONUS, LM_SCALE, SETUPS, make, readings
from support.lm_scores import oracle


def random_log_probs(batch, frames, seed):
    """Some frames are certain blanks, which the search skips."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(batch, frames, 6, generator=generator)
    logits[..., 1:3] = -1000
    logits[..., 0] += 100 * (torch.rand(batch, frames, generator=generator) < 0.2)
    return logits.log_softmax(dim=-1)


def exhaustive(log_probs, tokenizer, lm, setup, boost_of):
    """text -> (score, CTC score, LM score), from torch's CTC loss of every token sequence."""
    best = {}
    for size in range(len(log_probs) + 1):
        for tokens in itertools.product([3, 4, 5], repeat=size):
            target = torch.tensor(tokens, dtype=torch.long)
            am = -ctc_loss(log_probs, target, [len(log_probs)], [size], reduction="sum").item()
            if am < -60:
                continue
            text = tokenizer.decode(tokens)
            for units in readings(tokens, tokenizer, lm, setup):
                lm_score = oracle(lm).score(units) if lm else 0
                score = am + LM_SCALE * lm_score + LENGTH_BONUS * len(units) + boost_of(text)
                best[text] = max(best.get(text, (-1e9,)), (score, am, lm_score))
    return best


@pytest.mark.parametrize("boosted", [False, True])
@pytest.mark.parametrize("setup", SETUPS)
def test_equals_exhaustive_search(tmp_path, setup, boosted):
    tokenizer, lm = make(setup, tmp_path)
    phrase, edge = ("AB A", " ") if tokenizer.has_words else ("天天", "")
    reward = boosted * 0.9 * len(tokenizer.encode(phrase))

    def boost_of(text):
        padded = edge + text + edge
        return reward * sum(padded.startswith(edge + phrase + edge, i) for i in range(len(padded)))

    search = BeamSearch(
        tokenizer,
        beam_size=600,
        nbest=600,
        lm=lm,
        lm_scale=LM_SCALE,
        length_bonus=LENGTH_BONUS,
        hotwords=Hotwords({phrase: 0.9}, tokenizer) if boosted else None,
        token_beam=50,
    )
    log_probs, lengths = random_log_probs(4, 5, seed=len(setup)), torch.tensor([4, 5, 1, 5])
    for row, length, found in zip(log_probs, lengths, search(log_probs, lengths), strict=True):
        expected = exhaustive(row[:length], tokenizer, lm, setup, boost_of)
        assert sorted(h.text for h in found) == sorted(expected)
        assert [h.score for h in found] == sorted((h.score for h in found), reverse=True)
        for h in found:
            assert (h.score, h.am_score, h.lm_score) == pytest.approx(expected[h.text], abs=1e-4)


def tied_batch():
    """Whole-number scores tie often, and NaN in the padding shows if it is ever used."""
    log_probs = random_log_probs(9, 30, seed=1).round()
    log_probs[3] = -1.0
    lengths = torch.tensor([30, 0, 7, 19, 30, 1, 12, 25, 19])
    log_probs[torch.arange(30) >= lengths[:, None]] = torch.nan
    return log_probs, lengths


def narrow_search(setup, tmp_path):
    tokenizer, lm = make(setup, tmp_path)
    hotwords = Hotwords({tokenizer.decode([4, 5]): 1.0}, tokenizer)
    return BeamSearch(
        tokenizer, beam_size=4, nbest=4, lm=lm, hotwords=hotwords, tokens_per_frame=2, token_beam=3
    )


@pytest.mark.parametrize("setup", SETUPS)
def test_the_batch_changes_nothing(tmp_path, setup):
    search = narrow_search(setup, tmp_path)
    log_probs, lengths = tied_batch()
    alone = [search(x[None, :n], n[None])[0] for x, n in zip(log_probs, lengths, strict=True)]
    assert search(log_probs, lengths) == alone
    assert [h.text for h in alone[1]] == [""]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_search_for_the_best_alone_drops_far_prefixes_and_finds_the_same(tmp_path, setup):
    tokenizer, lm = make(setup, tmp_path)
    batch = 2 * random_log_probs(20, 12, seed=2), torch.full((20,), 12)
    alone, listed = (BeamSearch(tokenizer, beam_size=200, nbest=n, lm=lm)(*batch) for n in (1, 2))
    assert [found[0].text for found in alone] == [found[0].text for found in listed]


@pytest.mark.parametrize("setup", [name for name in SETUPS if name != "unspaced words"])
def test_a_narrow_beam_s_lattice_holds_the_true_n_best_list(tmp_path, setup):
    """Each token is a spike with one rival, so a text's tokens have few alignments."""
    tokenizer, lm = make(setup, tmp_path)
    settings = {"lm": lm, "lm_scale": LM_SCALE, "length_bonus": LENGTH_BONUS}
    rng = random.Random(0)
    for _ in range(4):
        pairs = [rng.sample([3, 4, 5], 2) for _ in range(9)]
        logits = torch.full((8 * len(pairs), 6), -1000.0)
        logits[:, 0] = 0
        for frame, pair in zip(logits[3::8], pairs, strict=True):
            frame[0], frame[pair] = -1000, torch.tensor([0, -2 * rng.random()])
        log_probs, expected = logits.log_softmax(dim=-1), {}
        for tokens in itertools.product(*pairs):
            am, (units,) = (
                log_probs[3::8][range(9), tokens].sum(),
                readings(tokens, tokenizer, lm, setup),
            )
            lm_score = oracle(lm).score(units) if lm else 0
            scores = (
                am.item() + LM_SCALE * lm_score + LENGTH_BONUS * len(units),
                am.item(),
                lm_score,
            )
            text = tokenizer.decode(tokens)
            expected[text] = max(expected.get(text, scores), scores)
        search = BeamSearch(tokenizer, beam_size=64, nbest=20, **settings)
        found = search.search_one(log_probs.numpy())
        assert [h.text for h in found] == sorted(expected, key=expected.get, reverse=True)[:20]
        for h in found:
            assert (h.score, h.am_score, h.lm_score) == pytest.approx(expected[h.text], abs=1e-4)


def test_recombination_keeps_the_best_segmentation_of_unspaced_words(tmp_path):
    tokenizer, lm = make("unspaced words", tmp_path)
    logits = torch.full((48, 6), -1000.0)
    logits[:, 0] = 0
    logits[3::8, 0], logits[3::8, 3:] = -1000, torch.randn(6, 3, generator=torch.manual_seed(0))
    log_probs = logits.log_softmax(dim=-1)
    expected = max(
        log_probs[3::8][range(6), tokens].sum().item() + 0.5 * oracle(lm).score(units)
        for tokens in itertools.product([3, 4, 5], repeat=6)
        for units in readings(tokens, tokenizer, lm, "unspaced words")
    )
    (found,) = BeamSearch(tokenizer, beam_size=64, lm=lm).search_one(log_probs.numpy())
    assert found.score == pytest.approx(expected, abs=1e-4)


def test_a_half_spoken_hotword_is_not_recombined_with_a_prefix_that_leads():
    tokenizer = CharTokenizer.train(["ABCDEX"])
    frames = [i for token in tokenizer.encode("XBCDE") for i in (token, *[0] * 9)]
    logits = 30.0 * torch.eye(tokenizer.vocab_size)[frames]
    logits[0, tokenizer.encode("A")] = 25.5
    search = BeamSearch(tokenizer, beam_size=2, hotwords=Hotwords({"ABCDE": 1.0}, tokenizer))
    assert search.search_one(logits.log_softmax(dim=-1).numpy())[0].text == "ABCDE"


def test_old_near_ties_do_not_crowd_out_a_word_that_the_next_one_confirms(tmp_path):
    tokenizer = CharTokenizer.train(["A B C X Y Z"])
    text = [list(words) for words in ("ACZY", "BCZY", "CAC", "CBC", "CX", "CX")] * 5
    train_ngram(text, 2, tmp_path / "lm.arpa")
    spoken = tokenizer.encode("A C A C A C C C X Y")
    logits = 30.0 * torch.eye(tokenizer.vocab_size)[[i for t in spoken for i in (t, 0, 0)]]
    a, b, x, z = (tokenizer.encode(letter)[0] for letter in "ABXZ")
    logits[:, b], logits[:, z] = logits[:, a] - 0.1, logits[:, x] - 1
    settings = {"beam_size": 4, "lm": LanguageModel(tmp_path / "lm.arpa", tokenizer), "lm_scale": 1}
    batch = logits.log_softmax(dim=-1)[None], torch.tensor([len(logits)])
    alone, listed = (BeamSearch(tokenizer, nbest=n, **settings)(*batch)[0][0] for n in (1, 2))
    assert alone.text == listed.text == "A C A C A C C C Z Y"


def test_threads_change_nothing(tmp_path, monkeypatch):
    search = narrow_search("words over pieces", tmp_path)
    expected = search(*tied_batch())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert search(*tied_batch()) == expected


@pytest.mark.parametrize("seed", range(3))
def test_pruning_on_a_device_keeps_the_hosts_tokens_even_where_they_tie(monkeypatch, seed):
    tokenizer = CharTokenizer.train(["THE QUICK BROWN FOX"])
    logits = torch.randn(4, 30, tokenizer.vocab_size, generator=torch.manual_seed(seed))
    batch = logits.log_softmax(dim=-1).round(), torch.tensor([30, 1, 17, 0])
    search = BeamSearch(tokenizer, nbest=8, tokens_per_frame=3, token_beam=2)
    expected = search(*batch)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert search(*batch) == expected


def test_lookahead_keeps_a_known_word_in_a_beam_of_one(tmp_path):
    tokenizer = CharTokenizer.train(["SEVEN F"])
    train_ngram([["SEVEN"]] * 9, 2, tmp_path / "lm.arpa")
    lm = LanguageModel(tmp_path / "lm.arpa", tokenizer)
    logits = 9.0 * torch.eye(tokenizer.vocab_size)[tokenizer.encode("SEFEN")]
    logits[2, tokenizer.encode("V")] = 8
    batch = logits.log_softmax(dim=-1)[None], torch.tensor([5])
    assert BeamSearch(tokenizer, beam_size=1)(*batch)[0][0].text == "SEFEN"
    assert BeamSearch(tokenizer, beam_size=1, lm=lm)(*batch)[0][0].text == "SEVEN"


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_a_broken_utterance_gets_a_result_and_harms_no_other(tmp_path, value):
    search = narrow_search("words over letters", tmp_path)
    log_probs, lengths = random_log_probs(2, 9, seed=0), torch.tensor([9, 9])
    expected = search(log_probs, lengths)[1]
    log_probs[0] = value
    broken, other = search(log_probs, lengths)
    assert (broken[0].text, other) == ("", expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beam_size": 0}, "--beam-size 0"),
        ({"nbest": 9}, "--nbest 9 is more than --beam-size 8"),
        ({"lm_scale": float("nan")}, "--lm-scale nan"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        BeamSearch(CharTokenizer.train(["A"]), **settings)
