import pytest
import torch

from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.lm import hotwords
from nunatak.decoding.lm.hotwords import Hotwords, read_hotwords
from nunatak.errors import UserError
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

TEXT = "NEW YORK CITY O'HARE YORKER"
LETTERS = CharTokenizer.train([TEXT])


def read(tmp_path, text, tokenizer=LETTERS):
    (tmp_path / "hot.txt").write_text(text, "utf-8")
    return read_hotwords(tmp_path / "hot.txt", tokenizer, default_boost=1.0)


def test_reads_phrases_as_people_type_them(tmp_path):
    text = "\ufeff# places\r\n new  York :2.5\r\n\r\nO’Hare\ncity\t-3\nyork: 0,5\nO'HARE\n"
    assert read(tmp_path, text) == {"NEW YORK": 2.5, "O'HARE": 1, "CITY": -3, "YORK": 0.5}
    assert read(tmp_path, "天 气：2", CharTokenizer.train(["天气"])) == {"天气": 2}


@pytest.mark.parametrize(
    ("line", "boosts"),
    [
        ("▁b e i n g :1.5\n▁m o d e r n :2.0", {"BEING": 1.5, "MODERN": 2}),
        ("▁GO OD ▁ NI GHT", {"GOOD NIGHT": 1}),
        ("▁GO OD :2 #0.35 @good_one", {"GOOD": 2}),
        ("▁GO OD @GOOD #0.35 :2", {"GOOD": 2}),
        ("你 好 ▁GO OD 好 :3", {"你好GOOD好": 3}),
        ("n ǐ h ǎo :2 #0.6 @你好", {"你好": 2}),
        ("G O O D @GOOD", {"GOOD": 1}),
        ("你 好 good  night\n你好ＧＯＯＤ night", {"你好GOOD NIGHT": 1}),
        ("go @home #1", {"GO @HOME #1": 1}),
        ("İyi straße", {"IYI STRAßE": 1}),
    ],
)
def test_reads_phrases_spelled_as_tokens_and_in_any_script(tmp_path, caplog, line, boosts):
    tokenizer = CharTokenizer.train(["BEING MODERN GOOD NIGHT 你好 @ #1 STRAßE Y"])
    assert read(tmp_path, line, tokenizer) == boosts
    assert ("threshold" in caplog.text) == ("#0." in line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("CITY 2", "no token for '2'"),
        ("Zone", "no token for 'Z', in 'Zone'"),
        (":2", "no phrase"),
        ("CITY :1.2.3", "not a number"),
        ("CITY :500", "from -100 to 100"),
        ("york :2", "listed above"),
        ("CITY " * 50, "over the limit"),
    ],
)
def test_names_the_bad_line(tmp_path, line, message):
    with pytest.raises(UserError, match=f"hot.txt:2: .*{message}"):
        read(tmp_path, f"YORK\n{line}")


def test_refuses_a_table_over_the_limit(monkeypatch):
    monkeypatch.setattr(hotwords, "MAX_TABLE_SIZE", 20)
    with pytest.raises(UserError, match="Use fewer"):
        Hotwords({"NEW YORK": 1}, LETTERS)


def spoken(tokens, tokenizer):
    frames = [token_or_blank for token in tokens for token_or_blank in (token, 0)]
    return 30.0 * torch.eye(tokenizer.vocab_size)[frames]


def best(logits, tokenizer, boosts, beam_size=8):
    search = BeamSearch(tokenizer, beam_size=beam_size, hotwords=Hotwords(boosts, tokenizer))
    return search(logits.log_softmax(dim=-1)[None], torch.tensor([len(logits)]))[0][0]


@pytest.mark.parametrize("tokenizer", [LETTERS, SentencePieceTokenizer.train([TEXT], 28)])
@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("NEW YORK CITY", ["NEW YORK", "YORK", "YORK CITY"]),
        ("NEW NEW YORK YORK", ["NEW YORK", "YORK", "YORK"]),
        ("NEW YORKER", []),
        ("ANEW YOR", []),
        ("O'HARE", ["O'HARE"]),
    ],
)
def test_whole_phrases_earn_their_boost_and_parts_nothing(tokenizer, text, matches):
    boosts = {"NEW YORK": 2.0, "YORK": 0.5, "YORK CITY": 1.0, "O'HARE": -1.0}
    found = best(spoken(tokenizer.encode(text), tokenizer), tokenizer, boosts)
    expected = sum(boosts[phrase] * len(tokenizer.encode(phrase)) for phrase in matches)
    assert found.score - found.am_score == pytest.approx(expected, abs=1e-3)


def test_a_half_spoken_phrase_survives_a_beam_of_one():
    logits = spoken(LETTERS.encode("WORK"), LETTERS)
    logits[0, LETTERS.encode("Y")] = 29
    assert best(logits, LETTERS, {}, beam_size=1).text == "WORK"
    assert best(logits, LETTERS, {"YORK": 1.5}, beam_size=1).text == "YORK"
