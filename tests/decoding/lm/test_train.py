import io
import itertools
import random

import arpa
import pytest
from kaldingram.train import NgramCounts

from nunatak.decoding.lm.arpa import read_arpa
from nunatak.decoding.lm.train import MAX_DISCOUNT, MIN_DISCOUNT, train_ngram
from nunatak.errors import UserError

TEXTS = {
    "repeated words": ["ONE", "TWO", "THREE"] * 300,
    "one word": ["ONE"],
    "all singletons": ["A B C", "D E"],
    "every pair": ["A A B B A", "B", "A B"] * 2,
    "marks and blanks": ["<s> 你 好 </s>", "", "<unk> 好"],
}


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("text", TEXTS)
def test_every_history_sums_to_one_and_rules_nothing_out(tmp_path, text, order):
    train_ngram((line.split() for line in TEXTS[text]), order, tmp_path / "lm.arpa")
    model = arpa.loadf(tmp_path / "lm.arpa", encoding="utf-8")[0]
    words = [word for word in model.vocabulary() if word != "<s>"]
    assert "<unk>" in words
    for size in range(order):
        for history in itertools.product(set(model.vocabulary()) - {"</s>"}, repeat=size):
            probs = [model.p((*history, word)) for word in words]
            assert sum(probs) == pytest.approx(1, abs=1e-5)
            assert min(probs) > 1e-12


def test_gzips_by_name(tmp_path):
    train_ngram([["你", "好"]], 2, tmp_path / "lm.arpa.gz")
    assert (tmp_path / "lm.arpa.gz").read_bytes()[:2] == b"\x1f\x8b"
    assert "好" in read_arpa(tmp_path / "lm.arpa.gz").vocabulary


def test_empty_text_writes_nothing(tmp_path):
    with pytest.raises(UserError, match="no words"):
        train_ngram([[], []], 3, tmp_path / "lm.arpa")
    assert not list(tmp_path.iterdir())


def kaldingram_arpa(sentences, order):
    """kaldingram's model, with the same <unk> and the same bounds on the discounts."""
    counts = NgramCounts(order)
    for sentence in sentences:
        counts.add_raw_counts_from_line(" ".join(sentence))
    unigrams = counts.counts[0][()]
    singletons = sum(n == 1 for word, n in unigrams.word_to_count.items() if word[0] != "<")
    for context in range(max(singletons, 1)):
        unigrams.add_count("<unk>", context, 1)
    unigrams.total_count -= unigrams.word_to_count["<s>"]
    unigrams.word_to_count["<s>"] = 0
    counts.cal_discounting_constants()
    counts.d[1:] = [min(max(d, MIN_DISCOUNT), MAX_DISCOUNT) for d in counts.d[1:]]
    counts.cal_f()
    counts.cal_bow()
    counts.print_as_arpa(text := io.StringIO())
    return text.getvalue()


@pytest.mark.parametrize("order", [1, 2, 3, 4, 7])
def test_the_file_has_kaldingram_s_lines_whatever_the_block_size(tmp_path, order, monkeypatch):
    monkeypatch.setattr("nunatak.decoding.lm.train._LINES_PER_WRITE", 50)
    rng = random.Random(order)
    for _ in range(40):
        words = [f"é{i}" for i in range(rng.choice([1, 2, 5, 300]))]
        weights = [1 / rank for rank in range(1, len(words) + 1)]
        longest = rng.choice([1, 3, 12])
        sentences = [
            rng.choices(words, weights, k=rng.randint(1, longest))
            for _ in range(rng.choice([1, 3, 100]))
        ] * rng.choice([1, 1, 2, 3])
        monkeypatch.setattr("nunatak.decoding.lm.train._BLOCK", rng.choice([7, 100, 10**6]))
        train_ngram(sentences, order, tmp_path / "lm.arpa")
        ours, theirs = (
            [
                sorted(section.replace("-0.0000000", "0.0000000").split("\n"))
                for section in text.split("\n\n")
            ]
            for text in (
                (tmp_path / "lm.arpa").read_text("utf-8"),
                kaldingram_arpa(sentences, order),
            )
        )
        assert ours == theirs
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["lm.arpa"]
