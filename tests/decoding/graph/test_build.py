"""Graphs, through the back end that needs no k2."""

import gzip
import itertools
import math
import shutil

import kaldifst
import kaldilm
import pytest
import torch

from nunatak.decoding.graph.build import build_graph, cached_graph
from nunatak.decoding.graph.fst import read_fst
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.lm.train import train_ngram
from nunatak.errors import UserError
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

TEXTS = ["A AB", "AB BA A", "A A", "B AA", "AB BA", "BA B B", "A AB BA"]
LETTERS = CharTokenizer.train(TEXTS)
PIECES = SentencePieceTokenizer.train(TEXTS, 9)
UNSPACED = CharTokenizer.train(["AB"])
ANY = range(2**31)


def train(path, sentences, order=3):
    train_ngram([list(sentence) for sentence in sentences], order, path)
    return path


@pytest.fixture
def arpa(tmp_path):
    return train(tmp_path / "words.arpa", map(str.split, TEXTS))


def one_best(tokenizer, arpa, **options):
    cache, options = arpa.parent / "cache", GraphOptions(**options)
    return open_graph_search("1best", tokenizer, arpa=arpa, cache_dir=cache, options=options)


def decode(search, tokenizer, frames):
    """The best hypothesis for frames that are each sure of one token."""
    logits = 30.0 * torch.eye(tokenizer.vocab_size)[frames]
    return search(logits.log_softmax(-1)[None], torch.tensor([len(frames)]))[0][0]


def best_alignment(log_probs, tokens):
    """Viterbi, as the limit of the CTC sum when scores are sharpened."""
    sizes = [len(log_probs)], [len(tokens)]
    targets = torch.tensor([tokens], dtype=torch.long)
    sharp = log_probs.double()[:, None] * 1e5
    return -torch.nn.functional.ctc_loss(sharp, targets, *sizes, reduction="sum").item() / 1e5


def sentence_scores(arpa, sentences):
    """LM scores by Kaldi's own compiler. Like ours, its G may back off where it need not."""
    table, fst = arpa.with_suffix(".words"), arpa.with_suffix(".fst")
    kaldilm.arpa2fst(str(arpa), str(fst), write_symbol_table=str(table))
    labels = dict(map(str.split, table.read_text().splitlines()))
    grammar = kaldifst.StdVectorFst.read(str(fst))
    for sentence in sentences:
        chain = kaldifst.make_linear_acceptor([int(labels[w]) for w in ("<s>", *sentence, "</s>")])
        path = kaldifst.shortest_path(kaldifst.compose(chain, grammar))
        yield -kaldifst.get_linear_symbol_sequence(path)[3].value


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    ("tokenizer", "over_tokens"),
    [(LETTERS, False), (PIECES, False), (UNSPACED, False), (UNSPACED, True)],
    ids=["letters", "pieces", "unspaced words", "unspaced characters"],
)
def test_1best_equals_exhaustive_search(tmp_path, tokenizer, over_tokens, order):
    sentences = [text.replace(" ", "") if over_tokens else text.split() for text in TEXTS]
    arpa = train(tmp_path / "lm.arpa", sentences, order)
    words = sorted({word for sentence in sentences for word in sentence})
    frames = 5
    candidates = [
        sentence
        for size in range(frames + 1)
        for sentence in itertools.product(words, repeat=size)
        if len(tokenizer.encode(" ".join(sentence))) <= frames
    ]
    lm_scores = list(sentence_scores(arpa, candidates))
    spellings = [tokenizer.encode(" ".join(sentence)) for sentence in candidates]
    search = one_best(tokenizer, arpa, search_beam=200)
    logits = 3 * torch.randn(8, frames, tokenizer.vocab_size, generator=torch.manual_seed(order))
    for log_probs, scale in zip(logits.log_softmax(-1), itertools.cycle([0.1, 0.7])):
        am_scores = [best_alignment(log_probs, tokens) for tokens in spellings]
        if tokenizer is LETTERS:  # a space may follow the last word
            space = tokenizer.symbols.index("▁")
            spaced = [best_alignment(log_probs, t and [*t, space]) for t in spellings]
            am_scores = list(map(max, am_scores, spaced))
        scores = [am + scale * lm for am, lm in zip(am_scores, lm_scores, strict=True)]
        best = scores.index(max(scores))
        [[found]] = search.with_lm_scale(scale)(log_probs[None], torch.tensor([frames]))
        assert found.score == pytest.approx(scores[best], abs=1e-3)
        assert found.lm_score == pytest.approx(lm_scores[best], abs=1e-3)
        assert list(found.tokens) == spellings[best]


def test_a_repeated_token_needs_a_blank_between(arpa):
    search, a = one_best(UNSPACED, arpa, lm_scale=0), UNSPACED.symbols.index("A")
    assert decode(search, UNSPACED, [a, a, a]).text == "A"
    assert decode(search, UNSPACED, [a, 0, a]).text == "AA"


def test_a_gzipped_lower_case_model_is_adapted_in_silence(arpa, capfd):
    lower = arpa.with_name("lower.arpa.gz")
    lower.write_bytes(gzip.compress(arpa.read_bytes().lower()))
    found = decode(one_best(LETTERS, lower), LETTERS, LETTERS.encode("A AB BA"))
    assert capfd.readouterr() == ("", "")
    [expected] = sentence_scores(arpa, [["A", "AB", "BA"]])
    assert (found.text, found.lm_score) == ("A AB BA", pytest.approx(expected, abs=1e-3))


def test_a_model_over_word_pieces(tmp_path):
    arpa = train(
        tmp_path / "lm.arpa", [[PIECES.symbols[i] for i in PIECES.encode(t)] for t in TEXTS]
    )
    assert decode(one_best(PIECES, arpa), PIECES, PIECES.encode("AB BA")).text == "AB BA"


def test_a_model_without_marks_or_with_missing_histories(tmp_path):
    arpa = tmp_path / "odd.arpa"
    arpa.write_text(
        "\\data\\\nngram 1=2\nngram 2=1\nngram 3=1\n\\1-grams:\n-1 A -0.5\n-2 B\n"
        "\\2-grams:\n-0.25 B A -0.125\n\\3-grams:\n-0.1 A B A\n\\end\\\n"
    )
    found = decode(one_best(LETTERS, arpa), LETTERS, LETTERS.encode("A B A"))
    assert found.lm_score == pytest.approx(-(1 + 2.5 + 0.25 + 0.625) * math.log(10), abs=1e-4)


def test_the_lexicon_and_words_are_written(arpa, tmp_path):
    files = build_graph(LETTERS, arpa, tmp_path / "lang")
    assert sorted(files) == sorted((tmp_path / "lang").glob("[!.]*"))
    lexicon, words = ((tmp_path / "lang" / n).read_text() for n in ("lexicon.txt", "words.txt"))
    assert lexicon == "A A\nAA A A\nAB A B\nB B\nBA B A\n"
    assert words == "<eps> 0\nA 1\nAA 2\nAB 3\nB 4\nBA 5\n"


def test_thousands_of_characters_give_a_graph_of_linear_size(tmp_path):
    characters = [chr(0x4E00 + i) for i in range(4300)]
    tokenizer = CharTokenizer.train(characters)
    arpa = train(tmp_path / "lm.arpa", itertools.pairwise(characters), order=2)
    folder = cached_graph(tokenizer, arpa, tmp_path / "cache")
    assert len(read_fst(folder / "HLG.fst", inputs=ANY, outputs=ANY).arcs) < 40 * len(characters)
    frames = [9, 9, 4000, 4000, 4000, 0, 4000, 7]
    assert decode(one_best(tokenizer, arpa), tokenizer, frames).tokens == (9, 4000, 4000, 7)


def test_the_cache_follows_content(arpa, tmp_path):
    folder = cached_graph(LETTERS, arpa, tmp_path / "cache")
    inode = (folder / "HLG.fst").stat().st_ino
    moved, copy = (tmp_path / "cache").rename(tmp_path / "moved"), tmp_path / "copy.arpa"
    shutil.copy(arpa, copy)
    folder = cached_graph(LETTERS, copy, moved)
    assert (folder / "HLG.fst").stat().st_ino == inode

    assert cached_graph(PIECES, arpa, moved) != folder
    copy.unlink()
    assert cached_graph(LETTERS, train(copy, [["A", "B"]]), moved) != folder
    whole = (folder / "HLG.fst").read_bytes()
    (folder / "HLG.fst").write_bytes(whole[:100])
    assert (cached_graph(LETTERS, arpa, moved) / "HLG.fst").read_bytes() == whole


def test_a_damaged_graph_is_named(arpa):
    path = cached_graph(LETTERS, arpa, arpa.parent / "cache") / "HLG.fst"
    path.write_bytes(path.read_bytes()[:-4] + b"\x7f" * 4)  # the last arc's target
    with pytest.raises(UserError, match=r"HLG\.fst: the graph is damaged"):
        one_best(LETTERS, arpa)


def test_a_bad_model_is_named(arpa):
    arpa.write_bytes(arpa.read_bytes()[:200])
    for path in (arpa, arpa.with_name("missing.arpa")):
        with pytest.raises(UserError, match=path.name):
            one_best(LETTERS, path)


@pytest.mark.parametrize(
    "option", [{"lm_scale": -1}, {"lm_scale": math.nan}, {"num_paths": 0}, {"search_beam": 0}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(UserError, match="--" + next(iter(option)).replace("_", "-")):
        GraphOptions(**option)
