"""Phrases that the beam search favours: their file, and an automaton that spots them."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nunatak.decoding.lm.units import Alphabet
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.text.tokenizer import WORD_START, Tokenizer
from nunatak.text.words import has_unspaced, is_script_break, split_words

DEFAULT_BOOST = 1.5  # nats per token
MAX_BOOST = 100
MAX_PHRASE_CHARACTERS = 200
MAX_TABLE_SIZE = 1 << 26  # states times distinct tokens, at 8 bytes an entry

_MOVE = np.dtype([("target", "i4"), ("gain", "f4")])
_STATE = np.dtype(
    [
        ("partial_boost", "f4"),  # what is taken back if the text ends here
        ("boost", "f4"),  # the highest boost of the phrases that this state lies within, or 0
    ]
)
_OTHER, _OTHER_UNSPACED = 0, 1  # The automaton's numbers for the letters that no phrase holds.
_WITH_BOOST = re.compile(r"(.*)[:：\t]\s*([-+]?[\d.,]*\d\.?)")
_THRESHOLD = re.compile(r"\s#[01]?\.\d+(?!\S)")
_ORIGINAL = re.compile(r"\s@(\S+)")
_FORMAT = "Write one phrase a line, with an optional boost after a colon: NEW YORK :2.5"

_Scores = NDArray[np.float64]

logger = logging.getLogger(__name__)


def read_hotwords(
    path: Path, tokenizer: Tokenizer, default_boost: float = DEFAULT_BOOST
) -> dict[str, float]:
    """Read each phrase, as the tokenizer writes it, and its boost."""
    if not abs(default_boost) <= MAX_BOOST:
        raise UserError(
            f"--hotword-boost {default_boost} is out of range. "
            f"Use a value from -{MAX_BOOST} to {MAX_BOOST}."
        )
    entries, lines_with_threshold = [], []
    for number, line in read_lines(path):
        if line.lstrip().startswith("#"):
            continue
        place = f"{path}:{number}"
        if len(line) > MAX_PHRASE_CHARACTERS:
            raise UserError(
                f"{place}: the line is over the limit of {MAX_PHRASE_CHARACTERS} characters. "
                f"{_FORMAT}"
            )
        line, thresholds = _THRESHOLD.subn("", line)
        if thresholds:
            lines_with_threshold.append(place)
        entries.append((place, *_read_line(line, default_boost, place)))
    boosts = spell_hotwords(entries, tokenizer)
    if lines_with_threshold:
        logger.warning(
            "%s: a #threshold is for keyword spotting, and has no effect on this search.",
            lines_with_threshold[0],
        )
    if not boosts:
        logger.warning("%s holds no phrases, so nothing is boosted", path)
    return boosts


def spell_hotwords(
    entries: Iterable[tuple[str, str, float]], tokenizer: Tokenizer
) -> dict[str, float]:
    """Write each phrase as the tokenizer does. An entry is its source, its text and its boost."""
    alphabet = Alphabet(tokenizer)
    boosts: dict[str, float] = {}
    for place, text, boost in entries:
        if not abs(boost) <= MAX_BOOST:
            raise UserError(f"{place}: the boost must be from -{MAX_BOOST} to {MAX_BOOST}. Try 2.")
        phrase = ""
        for word in split_words(text):
            if phrase and tokenizer.has_words and not is_script_break(phrase, word):
                phrase += " "
            phrase += _spell(word, alphabet, place)
        if not phrase:
            raise UserError(f"{place}: there is a boost but no phrase. {_FORMAT}")
        if boosts.setdefault(phrase, boost) != boost:
            raise UserError(f"{place}: '{phrase}' is listed above with another boost. Keep one.")
    return boosts


def _read_line(line: str, default_boost: float, place: str) -> tuple[str, float]:
    """Return the phrase and boost of a line of words, or of tokens as sherpa-onnx writes them."""
    original = _ORIGINAL.search(line)
    text, boost = _split_boost(_ORIGINAL.sub("", line).strip(), default_boost, place)
    letters = "".join(text.split())
    if WORD_START in letters:
        return letters.replace(WORD_START, " "), boost
    # Tokens that mark no words, such as pinyin, leave the phrase to @original. In any other line
    # an @ is part of the text.
    if original and (has_unspaced(original[1]) or original[1].replace("_", "") == letters):
        return original[1].replace("_", " "), boost
    return _split_boost(line.strip(), default_boost, place)


def _split_boost(line: str, default_boost: float, place: str) -> tuple[str, float]:
    match = _WITH_BOOST.fullmatch(line)
    if match is None:
        return line, default_boost
    try:
        boost = float(match[2].replace(",", "."))  # No boost is so large that 1,000 is meant.
    except ValueError:
        raise UserError(f"{place}: the boost '{match[2]}' is not a number. {_FORMAT}") from None
    return match[1], boost


def _spell(word: str, alphabet: Alphabet, place: str) -> str:
    spelling = alphabet.spell(word)
    if spelling is None:
        missing = next((c for c in word if alphabet.spell(c) is None), word)
        raise UserError(
            f"{place}: the model has no token for {missing!r}, in {word!r}. "
            f"Spell it as the transcripts would. {_FORMAT}"
        )
    return spelling


class HotwordTable(NamedTuple):
    """The automaton over tokens, which `beam/scorers.py` steps. The default boosts nothing."""

    columns: NDArray[np.int32]  # (tokens,): tokens that the phrases do not distinguish share one
    moves: NDArray[np.void] = np.zeros((1, 1), _MOVE)  # (states, columns)
    states: NDArray[np.void] = np.zeros(1, _STATE)
    start_state: int = 0


class Hotwords:
    """Contextual biasing. Each occurrence of a phrase earns its boost times its tokens.

    That is paid letter by letter, so that a half-spoken phrase stays in the beam, and taken back
    if the phrase breaks off. Phrases match whole words, however the tokens split them.

    The automaton reads a space on both sides of each word. An unspaced character counts as its own
    following space, which keeps the table as small as if there were none.
    """

    def __init__(self, boosts: Mapping[str, float], tokenizer: Tokenizer) -> None:
        spelled = {phrase: tokenizer.as_letters(phrase) for phrase in boosts}
        letters = {c: i for i, c in enumerate(sorted(set(" ").union(*spelled.values())), 2)}
        unspaced = [_OTHER_UNSPACED, *(i for c, i in letters.items() if has_unspaced(c))]

        def read(symbol: str, text: str) -> tuple[int, ...]:
            spelling = [letters[" "]] if symbol.startswith(WORD_START) else []
            for c in text:
                if has_unspaced(c):
                    spelling += [letters[" "], letters.get(c, _OTHER_UNSPACED)]
                else:
                    spelling.append(letters.get(c, _OTHER))
            return (*spelling, letters[" "]) if symbol[1:].endswith(WORD_START) else (*spelling,)

        spellings = [read(s, tokenizer.letters([i])) for i, s in enumerate(tokenizer.symbols)]
        columns = {spelling: i for i, spelling in enumerate(dict.fromkeys(spellings))}
        tree = _PhraseTree(letters[" "], unspaced)
        for phrase, boost in boosts.items():
            reward = boost * len(tokenizer.encode(phrase))
            written = spelled[phrase] if tokenizer.has_words else "".join(spelled[phrase].split())
            words = "".join(w if has_unspaced(w) else f"{w} " for w in split_words(written))
            tree.add([letters[c] for c in words], reward, boost)
        if len(tree.children) * max(len(columns), len(letters)) > MAX_TABLE_SIZE:
            raise UserError(
                f"{len(boosts):,} hotwords need a table over the limit of {MAX_TABLE_SIZE:,} "
                "entries. Use fewer, or add them to the language model's text (--lm-text)."
            )
        moves, rewards, advances, highest = tree.automaton(len(letters) + 2)
        after_space = tree.ends_word()

        def follow(spelling: tuple[int, ...]) -> tuple[NDArray[np.int32], _Scores]:
            rows, gains = np.arange(len(moves), dtype=np.int32), -advances
            for letter in spelling:
                is_second_space = after_space[rows] & (letter == letters[" "])
                rows = moves[rows, letter]
                gains += np.where(is_second_space, 0, rewards[rows])
            return rows, gains

        table, states = np.empty((len(moves), len(columns)), _MOVE), np.empty(len(moves), _STATE)
        for spelling, column in columns.items():
            rows, gain = follow(spelling)
            table["target"][:, column], table["gain"][:, column] = rows, gain + advances[rows]
        states["partial_boost"], states["boost"] = -follow((letters[" "],))[1], highest
        by_token = np.array([columns[spelling] for spelling in spellings], np.int32)
        self.table = HotwordTable(by_token, table, states, int(moves[0, letters[" "]]))


class _PhraseTree:
    """A prefix tree over letters, with node 0 as its root. Every phrase begins with a space."""

    def __init__(self, space: int, unspaced: list[int]) -> None:
        self._space, self._unspaced = space, unspaced
        self.children: list[dict[int, int]] = [{}]
        self._last_letters = [0]
        self._rewards = [0.0]  # of the phrase that ends at each node
        self._advances = [0.0]  # paid in advance, for the best phrase that goes on from the node
        self._boosts = [0.0]  # the highest of the phrases that run through the node

    def add(self, letters: list[int], reward: float, boost: float) -> None:
        node, size = 0, len(letters) - (letters[-1] == self._space)
        for done, letter in enumerate([self._space, *letters]):
            self._advances[node] = max(self._advances[node], reward * max(done - 1, 0) / size)
            node = self.children[node].setdefault(letter, len(self.children))
            if node == len(self.children):
                self.children.append({})
                self._last_letters.append(letter)
                self._rewards.append(0)
                self._advances.append(0)
                self._boosts.append(0)
            if 0 < done <= size:
                self._boosts[node] = max(self._boosts[node], boost)
        self._rewards[node] = reward

    def ends_word(self) -> NDArray[np.bool_]:
        return np.isin(self._last_letters, [self._space, *self._unspaced])

    def automaton(self, letter_count: int) -> tuple[NDArray[np.int32], _Scores, _Scores, _Scores]:
        """Return Aho-Corasick's (nodes, letters) moves, and each node's reward, advance, boost."""
        moves = np.zeros((len(self.children), letter_count), np.int32)
        moves[0, self._unspaced] = self.children[0].get(self._space, 0)
        rewards, advances, boosts = map(np.array, (self._rewards, self._advances, self._boosts))
        queue = deque([(0, 0)])  # Each node comes with its longest proper suffix in the tree.
        while queue:
            node, suffix = queue.popleft()
            moves[node] = moves[suffix]
            rewards[node] += rewards[suffix]
            advances[node] = max(advances[node], advances[suffix])
            boosts[node] = max(boosts[node], boosts[suffix])
            for letter, child in self.children[node].items():
                queue.append((child, moves[node, letter]))
                moves[node, letter] = child
        after_space = np.flatnonzero(self.ends_word())
        moves[after_space, self._space] = after_space  # Two spaces are one.
        return moves, rewards, advances, boosts
