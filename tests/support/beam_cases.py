"""Small vocabularies and language models, on which a beam search can be checked exhaustively."""

import itertools
import random

from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from support.lm_scores import oracle

# name -> the tokens, the LM's units, and its order
SETUPS = {
    "no lm": ("▁ A B", "", 0),
    "words over letters": ("▁ A B", "A AB BA ABB", 3),
    "unigram words": ("▁ A B", "A AB BA ABB", 1),
    "words over pieces": ("▁A ▁AB B", "A AB ABB ABBB", 2),
    "tokens": ("▁A ▁AB B", "▁A B", 3),
    "unigram tokens": ("▁A ▁AB B", "▁A B", 1),
    "letters without spaces": ("▁ A B", "A B", 2),
    "unspaced words": ("天 气 好", "天 天气 气好天 好", 3),
}
LM_SCALE, LENGTH_BONUS = 0.7, 0.4


def make(setup, tmp_path):
    tokens, units, order = SETUPS[setup]
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *tokens.split()])
    if not order:
        return tokenizer, None
    rng = random.Random(0)
    text = [rng.choices(units.split(), k=rng.randint(1, 4)) for _ in range(12)]
    train_ngram(text, order, tmp_path / "lm.arpa")
    return tokenizer, LanguageModel(tmp_path / "lm.arpa", tokenizer)


def readings(tokens, tokenizer, lm, setup):
    """Every sequence of LM units that the tokens can stand for."""
    if lm is None:
        return [tokens]
    if setup == "letters without spaces":
        return [list(tokenizer.decode(tokens).replace(" ", ""))]
    if setup != "unspaced words" or not tokens:
        return [oracle(lm).split(tokens)]
    text, words = tokenizer.decode(tokens), SETUPS[setup][1].split()
    splits = [
        "".join(map(str.__add__, ("", *gaps), text)).split()
        for gaps in itertools.product(["", " "], repeat=len(text) - 1)
    ]
    return [s for s in splits if all(len(u) == 1 or any(w.startswith(u) for w in words) for u in s)]
