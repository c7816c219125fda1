"""What the beam searches of CTC and of a transducer share: labels, hashes and pruning.

A label is a token times 2, plus 1 if the search has put a word boundary before it, which it does
only where the text does not show the language model's words. A hash stands for a label sequence.
"""

import numpy as np
from torch import Tensor

from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, Array, Device, library
from nunatak.errors import UserError

MAX_BEAM_SIZE = 1024  # This keeps fixed-point scores inside int64.
FLOOR = -1e4  # In nats. It replaces -inf and NaN, so that every utterance keeps a path.
NO_LABEL, NO_HASH, EMPTY_HASH = -2, 0, 1
_HASH_MULTIPLIER = 0x5851F42D4C957F2D  # It is odd, so no bit is lost when the product wraps.


def check_nbest(nbest: int, beam_size: int) -> None:
    if nbest > beam_size:
        raise UserError(f"--nbest {nbest} is more than --beam-size {beam_size}. Raise that.")


def search_device(scores: Tensor) -> Device:
    """On the CPU a search runs in numpy. See `decoding/lm/fixed_point.py`."""
    return None if scores.is_cpu else scores.device


def longer_hash(hashes: Array, labels: Array) -> Array:
    """The hash of each sequence with one more label."""
    return ((hashes ^ (hashes >> 29)) + labels) * _HASH_MULTIPLIER


def split_labels(labels: Array, has_breaks: bool) -> tuple[Array, Array | None]:
    """The tokens and the word boundaries, as a scorer takes them."""
    return labels >> 1, labels & 1 == 1 if has_breaks else None


def count_to(count: int, like: Array) -> Array:
    """The numbers from 0 to `count` - 1, in the library and on the device of `like`."""
    if library(like) is np:
        return np.arange(count)
    return library(like).arange(count, device=like.device)


def best_options(totals: Array, beam_size: int, numbers: Array) -> tuple[Array, Array]:
    """The best rows of (options, utterances) in each column, and whether they are impossible."""
    # With the row in its low bits every key is distinct, and a tie goes to the earlier row.
    bits = len(totals).bit_length()
    costs = -totals
    if library(totals) is np:
        keys = np.minimum(costs, -IMPOSSIBLE) << bits | numbers[: len(totals), None]
        keys = np.ascontiguousarray(keys.T)
        keys.sort()
        keys = np.ascontiguousarray(keys[:, :beam_size].T)
    else:
        keys = costs.clamp_max(-IMPOSSIBLE) << bits | numbers[: len(totals), None]
        keys = keys.topk(beam_size, dim=0, largest=False).values
    return keys & ((1 << bits) - 1), keys > -IMPOSSIBLE // 2 << bits
