"""Where one window of a long recording hands over to the next."""

import numpy as np
from torch import Tensor

from nunatak.text.tokenizer import BLANK_ID, WORD_START, Tokenizer


def find_seam(earlier: Tensor, later: Tensor, tokenizer: Tokenizer) -> int:
    """A frame of the overlap, of which both windows' (frames, vocabulary) outputs are given.

    Two windows may place a token a frame apart, so a fixed seam would repeat some tokens and lose
    others. This one is in the longest pause between words that both hear, away from the edges.
    """
    paths = np.stack([window.argmax(dim=1).cpu().numpy() for window in (earlier, later)])
    frames = paths.shape[1]
    symbols = tokenizer.symbols
    is_space = paths == (symbols.index(WORD_START) if WORD_START in symbols else -1)
    is_quiet = ((paths == BLANK_ID) | is_space).all(axis=0)
    low, high = frames // 6, frames - frames // 6
    edges = np.flatnonzero(np.diff(np.pad(is_quiet[low:high], 1))) + low
    best, seam = (False, 0), frames // 2
    for start, end in edges.reshape(-1, 2).tolist():
        following = paths[1, start:][paths[1, start:] != BLANK_ID]
        goes_on = len(following) and not symbols[following[0]].startswith(WORD_START)
        rank = (not (tokenizer.has_words and goes_on), end - start)
        if rank > best:
            # A lone WORD_START may be the first piece of the next word, so it stays with that.
            spaces = np.flatnonzero(is_space[1, start:end])
            best, seam = rank, start + int(min([(end - start) // 2, *spaces[:1]]))
    return seam
