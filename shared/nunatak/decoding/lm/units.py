"""How the words of a language model relate to a tokenizer: its units and its letter case."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nunatak.decoding.lm.arpa import Arpa
from nunatak.errors import UserError
from nunatak.text.asr_rules import Case, change_case, is_unspaced
from nunatak.text.tokenizer import WORD_START, Tokenizer

# The shares of unigram probability that the tokens must be able to spell. A word model may well
# hold numbers and foreign words; a model of the same tokens holds almost nothing else.
MIN_WORD_COVERAGE, MIN_TOKEN_COVERAGE = 0.5, 0.95

_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|#\d+|!SIL")  # Nobody says <s>, [noise] or #0.
_SPACE_NAMES = ("<space>", "<SPACE>", "|", "_")  # Other toolkits' character models use these.
_RETRAIN = "Use a model of this corpus's words, or train one in stage 2 (see --lm-text)."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LmUnits:
    """What a language model counts, and how its entries are written with a tokenizer's tokens."""

    over_tokens: bool  # If false, the model is over words, each of one token or more.
    # The index in `Arpa.vocabulary` of each word or token symbol, as the tokenizer writes it.
    # Marks such as <s> and <unk>, and words that the tokens cannot spell, are left out.
    word_ids: dict[str, int]


class Alphabet:
    """The characters that a tokenizer can write."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, pieces = tokenizer, tokenizer.text_symbols
        if tokenizer.splits_characters:  # Only the characters that it has learned show its case.
            learned = (i for i in tokenizer.text_ids if tokenizer.symbols[i][:3] != "<0x")
            pieces = [tokenizer.decode([i]) for i in learned]
        self.characters = set("".join(pieces))
        upper = sum(c.isupper() for c in self.characters)
        lower = sum(c.islower() for c in self.characters)
        self._cases: tuple[Case, Case] = ("upper", "lower") if upper > lower else ("lower", "upper")
        self._has_one_case = not (upper and lower)

    def spell(self, word: str) -> str | None:
        """Return `word` in a letter case that the tokens have, or None if there is none."""
        found = next(filter(self.characters.issuperset, self._spellings(word)), None)
        if found is None and self._tokenizer.splits_characters:
            found = change_case(word, self._cases[0]) if self._has_one_case else word
            return None if self._tokenizer.unk_id in self._tokenizer.encode(found) else found
        return found

    def _spellings(self, word: str) -> Iterator[str]:
        """Yield the ways to write a word, from the nearest to the word itself."""
        yield word
        # NFKC makes full-width letters plain.
        for written in (word, unicodedata.normalize("NFKC", word.replace("’", "'"))):
            yield written
            for case in self._cases:
                yield change_case(written, case)
                yield written.upper() if case == "upper" else written.lower()  # Makes SS of ß.


def match_units(arpa: Arpa, tokenizer: Tokenizer) -> LmUnits:
    """Adapt the model's words to the tokenizer, or raise a UserError that names the mismatch."""
    words = {i: w for i, w in enumerate(arpa.vocabulary) if not _MARK.fullmatch(w)}
    if not words:
        raise UserError(f"{arpa.path}: the model has no words, only marks like <s>. {_RETRAIN}")
    alphabet = Alphabet(tokenizer)
    symbols = set(tokenizer.text_symbols)
    if not _is_over_tokens(arpa, list(words.values()), tokenizer):
        word_ids = _match(arpa, words, alphabet.spell, MIN_WORD_COVERAGE, "words")
        return LmUnits(over_tokens=False, word_ids=word_ids)

    def as_symbol(word: str) -> str | None:
        if word in _SPACE_NAMES and word not in symbols:
            word = WORD_START
        return next((s for s in (word, word.upper(), word.lower()) if s in symbols), None)

    words |= {i: w for i, w in enumerate(arpa.vocabulary) if w in _SPACE_NAMES}
    # A model of characters from other text may hold many that this corpus lacks.
    is_pieces = any(len(w) > 1 and w not in _SPACE_NAMES for w in words.values())
    coverage = MIN_TOKEN_COVERAGE if is_pieces else MIN_WORD_COVERAGE
    word_ids = _match(arpa, words, as_symbol, coverage, "tokens")
    if 2 * len(word_ids) < len(symbols):
        logger.warning(
            f"{arpa.path} knows only {len(word_ids)} of the {len(symbols)} tokens and scores the "
            "rest as unknown. Check that it was trained with this tokenizer."
        )
    return LmUnits(over_tokens=True, word_ids=word_ids)


def _is_over_tokens(arpa: Arpa, words: Sequence[str], tokenizer: Tokenizer) -> bool:
    symbols = tokenizer.text_symbols
    if any(len(word) > 1 for word in words):
        # One stray word of a web-sized vocabulary must not decide it.
        return sum(word.startswith(WORD_START) for word in words) > 0.01 * len(words)
    has_pieces = any(len(symbol.lstrip(WORD_START)) > 1 for symbol in symbols)
    if has_pieces and not is_unspaced("".join(words)):  # A Chinese character is a word.
        raise UserError(
            f"{arpa.path}: the model is over characters, but the tokens are word pieces. {_RETRAIN}"
        )
    return all(len(symbol) == 1 for symbol in symbols)


def _match(
    arpa: Arpa,
    words: dict[int, str],
    spell: Callable[[str], str | None],
    min_coverage: float,
    unit: str,
) -> dict[str, int]:
    probs = np.exp(arpa.ngrams[0].log_probs.astype(np.float64)).tolist()
    word_ids: dict[str, int] = {}
    missing, changed = [], []
    # Of words that differ only in case, the likeliest gets the spelling.
    for i in sorted(words, key=lambda i: -probs[i]):
        spelling = spell(words[i])
        if spelling is None:
            missing.append(i)
        elif word_ids.setdefault(spelling, i) == i and spelling != words[i]:
            changed.append(f"{words[i]} -> {spelling}")
    lost = sum(probs[i] for i in missing) / sum(probs[i] for i in words)
    mismatch = (
        f"{arpa.path}: the tokenizer cannot write {len(missing):,} of the model's "
        f"{len(words):,} {unit} ({lost:.1%} of its probability), "
        f"such as {', '.join(words[i] for i in missing[:5])}."
    )
    if 1 - lost < min_coverage:
        raise UserError(f"{mismatch} It is for another language or tokenizer. {_RETRAIN}")
    if missing:
        logger.log(logging.WARNING if lost > 0.01 else logging.INFO, "%s Skipping them.", mismatch)
    if changed:
        logger.info(
            f"{arpa.path}: adapted {len(changed)} {unit} to the tokens' letter case or signs "
            f"({changed[0]})"
        )
    return word_ids
