"""Joins timed tokens into timed words."""

from collections.abc import Sequence
from dataclasses import dataclass

from nunatak.decoding.hypothesis import TimedToken
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.words import continues_word, split_words

Span = tuple[int, int, float]  # a token's start frame, end frame and peak probability


@dataclass(frozen=True)
class AlignedWord:
    """A word of a hypothesis, with its span in encoder frames."""

    text: str
    start: int  # the first frame of its first token
    end: int  # one past the last frame of its last token
    confidence: float  # the minimum of its tokens' peak probabilities, from 0 to 1


def spread(count: int, frames: int) -> list[Span]:
    """Divide `frames` evenly into `count` spans of confidence 0."""
    return [(i * frames // count, -(-(i + 1) * frames // count), 0.0) for i in range(count)]


def words_of_timed(timed: Sequence[TimedToken], tokenizer: Tokenizer) -> list[AlignedWord]:
    return words_of_spans([each.token for each in timed], [each[1:] for each in timed], tokenizer)


def words_of_spans(
    tokens: Sequence[int], spans: list[Span], tokenizer: Tokenizer
) -> list[AlignedWord]:
    """Join tokens into words, given each token's first frame, its end and its probability."""
    words: list[AlignedWord] = []
    follows_space, begun = False, None
    written = tokenizer.decode_each(tokens)
    for token, piece, (first, end, confidence) in zip(tokens, written, spans, strict=True):
        if piece[:1].isspace():
            follows_space = True
        elif begun:  # Earlier tokens hold the first bytes of this one's character.
            first, confidence = begun[0], min(begun[1], confidence)
        parts = split_words(piece)  # A piece such as 今天 holds two words.
        begun = (first, confidence) if not parts and tokenizer.letters([token]) else None
        for text, (low, high, _) in zip(parts, spread(len(parts), end - first), strict=True):
            word = AlignedWord(text, first + low, first + high, confidence)
            if words and not follows_space and continues_word(words[-1].text, text):
                head = words.pop()
                least = min(head.confidence, confidence)
                word = AlignedWord(head.text + text, head.start, word.end, least)
            words.append(word)
            follows_space = False
        follows_space |= piece[-1:].isspace()
    return words
