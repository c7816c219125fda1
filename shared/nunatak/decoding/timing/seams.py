"""Seams, where a long recording's transcript switches from one window to the next."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.byte_pieces import starts_inside_character
from nunatak.text.words import continues_word, has_unspaced


def find_seam(earlier: Tensor, later: Tensor, tokenizer: Tokenizer) -> int:
    """Choose the frame at which to change windows, from each one's best token in each shared frame.

    Two windows may place a token a frame apart, so a fixed seam would repeat some tokens and lose
    others. This one is in the longest pause between words that both agree on, away from the edges.
    """
    paths = np.stack([window.cpu().numpy() for window in (earlier, later)])
    frames = paths.shape[1]
    is_blank, is_space = paths == tokenizer.blank_id, paths == tokenizer.space_id
    is_quiet = (is_blank | is_space).all(axis=0)
    low, high = frames // 6, frames - frames // 6
    edges = np.flatnonzero(np.diff(np.pad(is_quiet[low:high], 1))) + low
    best, seam = (False, 0), frames // 2
    for start, end in edges.reshape(-1, 2).tolist():
        before = tokenizer.decode(paths[0, :start].tolist())
        following = paths[1, start:][~is_blank[1, start:]][:1].tolist()
        is_inside_word = (
            bool(following)
            and not tokenizer.starts_word(following[0])
            and (
                starts_inside_character(tokenizer.letters(following))
                or continues_word(before, tokenizer.decode(following))
            )
        )
        rank = (not is_inside_word, end - start)
        if rank > best:
            # A lone space token may be the first piece of the next word, so it stays with that.
            spaces = np.flatnonzero(is_space[1, start:end])
            best, seam = rank, start + int(min([(end - start) // 2, *spaces[:1]]))
    return seam


def join_at_seams(texts: Iterable[str], tokenizer: Tokenizer) -> str:
    """The texts between seams as one. No space is put between two unspaced characters."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and tokenizer.has_words and not all(map(has_unspaced, [parts[-1][-1], text[0]])):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)
