import logging
import math
import random

import arpa
import pytest

from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.lm.units import match_units
from nunatak.errors import UserError
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from support.lm_scores import searched_score

TEXT = "THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG'S BOX"
LETTERS = CharTokenizer.train([TEXT])
PIECES = SentencePieceTokenizer.train([TEXT], 45)
CHINESE = CharTokenizer.train(["今天气很好"])


@pytest.fixture
def trained(tmp_path):
    def train(*lines, order=2):
        train_ngram((line.split() for line in lines), order, tmp_path / "lm.arpa")
        return tmp_path / "lm.arpa"

    return train


def assert_scores_match_the_arpa_package(path, sentences):
    peer = arpa.loadf(path, encoding="utf-8")[0]
    expected = [peer.log_s(tuple(words)) * math.log(10) for words in sentences]
    lm = LanguageModel(path, LETTERS)
    found = [searched_score(lm, " ".join(words).upper()) for words in sentences]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_scores_match_an_independent_scorer(trained, order):
    rng = random.Random(order)
    sentences = [rng.choices(TEXT.split()[:4], k=rng.randint(1, 9)) for _ in range(80)]
    path = trained(*map(" ".join, sentences[:40]), order=order)
    assert_scores_match_the_arpa_package(path, sentences)


def test_scores_of_another_tools_lower_case_model(real_data):
    path = real_data / "lm" / "lowercase-3gram.arpa"
    model = read_arpa(path)
    rng = random.Random(0)
    trigrams = model.ngrams[2].words.tolist()
    rows = [
        [model.vocabulary[i] for row in rng.sample(trigrams, 3) for i in row] for _ in range(99)
    ]
    assert_scores_match_the_arpa_package(path, [[w for w in r if w[0] != "<"] for r in rows])


def test_pruned_model_without_marks(tmp_path, caplog):
    """BE BE GO has no suffix BE GO, GO GO BE has no history, and BE BE is there twice."""
    (tmp_path / "lm").write_text(
        "\\data\\\nngram 1=2\nngram 2=2\nngram 3=2\n\\1-grams:\n-1 BE -0.5\n-2 GO -0.25\n"
        "\\2-grams:\n-0.3 BE BE -0.7\n-0.4 BE BE\n\\3-grams:\n-0.1 BE BE GO\n-0.2 GO GO BE\n\\end\\"
    )
    lm = LanguageModel(tmp_path / "lm", LETTERS)
    scores = [searched_score(lm, text) for text in ("BE BE GO", "GO GO BE", "")]
    expected = [-1 - 0.3 - 0.1 - 0.25, -2 - 2.25 - 1.25 - 0.5, 0]
    assert [score / math.log(10) for score in scores] == pytest.approx(expected, abs=1e-3)
    assert "skipping 1 3-grams" in caplog.text


def test_an_unknown_word_costs_more_the_longer_it_is(trained):
    lm = LanguageModel(trained(TEXT), LETTERS)
    known, short, long = (searched_score(lm, f"THE {w}") for w in ("FOX", "FOO", "FOOFOO"))
    assert known > short > long


@pytest.mark.parametrize(
    ("line", "tokenizer", "over_tokens", "units"),
    [
        ("the fox 42", LETTERS, False, {"THE", "FOX"}),
        ("The dog’s [noise]", PIECES, False, {"THE", "DOG'S"}),
        ("▁the ▁ o x", PIECES, True, {"▁THE", "▁", "O", "X"}),
        ("T H E ▁ O", LETTERS, True, set("THE▁O")),
        ("t h e <space> o", LETTERS, True, set("THE▁O")),
        ("t h e | o", LETTERS, True, set("THE▁O")),
        ("今 天 好", CHINESE, True, set("今天好")),
        ("今天 天气 好", CHINESE, False, {"今天", "天气", "好"}),
    ],
)
def test_units_and_case_are_worked_out(trained, line, tokenizer, over_tokens, units):
    found = match_units(read_arpa(trained(line)), tokenizer)
    assert (found.over_tokens, set(found.word_ids)) == (over_tokens, units)


def test_the_likeliest_case_wins_and_changes_are_logged(trained, caplog):
    caplog.set_level(logging.INFO)
    model = read_arpa(trained("The the the the 42", order=1))
    assert match_units(model, LETTERS).word_ids == {"THE": model.vocabulary.index("the")}
    assert "the -> THE" in caplog.text
    assert "such as 42" in caplog.text


@pytest.mark.parametrize(
    ("line", "tokenizer", "message"),
    [
        ("今天 天气", LETTERS, "cannot write 2 of the model's 2 words"),
        ("THE FOX", CHINESE, "such as THE, FOX"),
        ("▁THE ▁ZEB RAS", PIECES, "cannot write 2 of the model's 3 tokens"),
        ("▁THE ▁FOX", LETTERS, "another language or tokenizer"),
        ("T H E", PIECES, "over characters, but the tokens are word pieces"),
        ("[noise]", LETTERS, "no words"),
    ],
)
def test_a_mismatch_is_named(trained, line, tokenizer, message):
    with pytest.raises(UserError, match=message):
        LanguageModel(trained(line), tokenizer)
