import itertools

import arpa
import pytest

from nunatak.errors import UserError
from nunatak.lm.arpa import read_arpa
from nunatak.lm.train import train_ngram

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
